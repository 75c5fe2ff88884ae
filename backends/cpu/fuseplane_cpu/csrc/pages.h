// The KV cache's layout. A page is one block of one KV head of one layer: its keys, then its values.
//
// Both are stored as panels (tile.h), so attention multiplies straight from the pages. A key panel's columns are 16
// tokens (8 in a block of 8), and a value panel's are 16 of the head's dimensions.
#pragma once

#include "tile.h"

constexpr int kMaxHeadSize = 512;

struct Pages {
  char* first;  // this layer's first head in block 0
  int64_t block_bytes, block_size, num_kv_heads, head_size, format;

  int key_columns() const { return std::min<int>(block_size, kPanel); }
  long key_values() const { return block_size * head_size; }
  long page_values() const { return key_values() + block_size * round_up(head_size, kPanel); }

  template <class F>
  Stored<F>* page(long block, long head) const {
    return reinterpret_cast<Stored<F>*>(first + block * block_bytes) + head * page_values();
  }
  // The key panel that holds the token at `offset` in the page.
  template <class F>
  Stored<F>* keys(Stored<F>* page, long offset) const {
    return page + offset / kPanel * kPanel * head_size;
  }
  template <class F>
  Stored<F>* values(Stored<F>* page, long panel) const {
    return page + key_values() + panel * kPanel * block_size;
  }
};
