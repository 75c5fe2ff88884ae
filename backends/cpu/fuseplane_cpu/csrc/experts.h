// A step's (token, expert) pairs, sorted by expert and cut into blocks for the linear kernel.
#pragma once

#include <cstdint>

constexpr int kExpertBlockRows = 48;

struct Block {
  int32_t expert, first_row, num_rows;
};

struct Grouping {
  int32_t* num_blocks;  // null: the rows are not grouped
  Block* blocks;
  int32_t* tokens;  // of each sorted row; null where the input is already sorted
};
