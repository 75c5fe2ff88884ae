// What a mixture of experts needs around its two linear layers: routing, sorting by expert, and the weighted sum.
#include "experts.h"

#include <numeric>

#include "formats.h"
#include "team.h"

namespace {

struct RouteArguments {
  const int32_t* num_rows;
  Matrix logits, weights, chosen;
  const float* bias;  // may be null
  int64_t num_experts, top_k, sigmoid, normalize, num_groups, top_groups, group_leaders;
  double factor;
};

struct ReweighArguments {
  const int32_t* num_rows;
  Matrix weights, chosen, out;
  const float* factors;
  int64_t top_k;
};

struct MixArguments {
  const int32_t* num_rows;
  Matrix weights, chosen, results, out;
  Grouping grouping;
  int32_t* places;  // [token][choice]: its sorted row, or -1 if another rank has the expert
  int64_t first_expert, num_experts, top_k, width, format;
};

// Puts the indices of the `wanted` largest first, in order. Of equals the first wins, and NaN beats any number, so
// that it reaches the result.
void choose(const float* values, int32_t* order, long count, long wanted) {
  std::iota(order, order + count, 0);
  auto key = [&](int32_t i) { return values[i] == values[i] ? values[i] : INFINITY; };
  std::partial_sort(order, order + wanted, order + count, [&](int32_t a, int32_t b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
}

void close_groups(const RouteArguments& a, float* ranking, float* group_scores, int32_t* order) {
  const long size = a.num_experts / a.num_groups;
  for (long group = 0; group < a.num_groups; group++) {
    choose(ranking + group * size, order, size, a.group_leaders);
    group_scores[group] = 0;
    for (long i = 0; i < a.group_leaders; i++) group_scores[group] += ranking[group * size + order[i]];
  }
  choose(group_scores, order, a.num_groups, a.top_groups);
  for (long i = a.top_groups; i < a.num_groups; i++) std::fill_n(ranking + order[i] * size, size, -INFINITY);
}

}  // namespace

EXPORT void route(const RouteArguments& a, Worker& worker) {
  const long count = a.num_experts;
  float *scores = reinterpret_cast<float*>(worker.scratch(4 * count * sizeof(float))), *ranking = scores + count;
  int32_t* order = reinterpret_cast<int32_t*>(scores + 3 * count);
  worker.for_each(*a.num_rows, [&](long row) {
    const float *logits = a.logits.row<Float32>(row), top = *std::max_element(logits, logits + count);
    float total = 0;
    for (long e = 0; e < count; e++) total += scores[e] = a.sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e] - top);
    for (long e = 0; e < count; e++) ranking[e] = (scores[e] /= a.sigmoid ? 1 : total) + (a.bias ? a.bias[e] : 0);
    if (a.top_groups < a.num_groups) close_groups(a, ranking, scores + 2 * count, order);
    choose(ranking, order, count, a.top_k);
    total = 1e-20f;
    for (long i = 0; i < a.top_k; i++) total += scores[order[i]];
    for (long i = 0; i < a.top_k; i++) a.weights.row<Float32>(row)[i] = scores[order[i]] / (a.normalize ? total : 1) * float(a.factor);
    std::memcpy(a.chosen.row<Float32>(row), order, a.top_k * sizeof *order);
  });
}

EXPORT void scale_by_expert(const ReweighArguments& a, Worker& worker) {
  worker.for_each(*a.num_rows, [&](long row) {
    const int32_t* chosen = reinterpret_cast<const int32_t*>(a.chosen.row<Float32>(row));
    for (long i = 0; i < a.top_k; i++) a.out.row<Float32>(row)[i] = a.weights.row<Float32>(row)[i] * a.factors[chosen[i]];
  });
}

EXPORT void sort_by_expert(const MixArguments& a, Worker& worker) {
  worker.for_each(1, [&](long) {
    auto own = [&](long token, long i) {  // -1 if another rank has it
      const int64_t expert = reinterpret_cast<const int32_t*>(a.chosen.row<Float32>(token))[i] - a.first_expert;
      return 0 <= expert && expert < a.num_experts ? expert : -1;
    };
    int32_t* next = reinterpret_cast<int32_t*>(worker.scratch(a.num_experts * sizeof(int32_t)));
    std::fill_n(next, a.num_experts, 0);
    for (long token = 0; token < *a.num_rows; token++)
      for (long i = 0; i < a.top_k; i++)
        if (const long expert = own(token, i); expert >= 0) next[expert]++;
    Block* block = a.grouping.blocks;
    for (int32_t expert = 0, start = 0; expert < a.num_experts; expert++) {
      const int32_t count = next[expert], parts = ceil_div(count, kExpertBlockRows);
      for (int32_t part = 0; part < parts; part++) {
        const int32_t first = long(count) * part / parts;
        *block++ = {expert, start + first, int32_t(long(count) * (part + 1) / parts) - first};
      }
      next[expert] = start;
      start += count;
    }
    *a.grouping.num_blocks = block - a.grouping.blocks;
    for (long token = 0; token < *a.num_rows; token++) {
      for (long i = 0; i < a.top_k; i++) {
        const long expert = own(token, i), place = a.places[token * a.top_k + i] = expert < 0 ? -1 : next[expert]++;
        if (place >= 0) a.grouping.tokens[place] = token;
      }
    }
  });
}

EXPORT void sum_experts(const MixArguments& a, Worker& worker) {
  with_format(a.format, [&](auto format) {
    using F = decltype(format);
    worker.for_each(*a.num_rows, [&](long token) {
      for (long k = 0; k < a.width; k += kLanes) {
        Vec sum = {};
        for (long i = 0; i < a.top_k; i++)
          if (const long place = a.places[token * a.top_k + i]; place >= 0)
            sum += read_some<F>(a.results.row<F>(place) + k, a.width - k) * a.weights.row<Float32>(token)[i];
        write_some<F>(a.out.row<F>(token) + k, a.width - k, sum);
      }
    });
  });
}
