// Packing bfloat16 panels into 12 bits, and unpacking a whole one.
#include "twelve_bits.h"

#include "team.h"

namespace {

struct TwelveBitArguments {
  const uint16_t* dense;
  int64_t num_panels;
  Weight weight;  // zeroed. Without `data`, each panel's exceptions are only counted, into `groups`
};

}  // namespace

EXPORT void pack_twelve_bits(const TwelveBitArguments& a, Worker& worker) {
  const Weight& w = a.weight;
  const long size = w.depth<BFloat16>() * kPanel;
  uint8_t codes[256];
  std::fill_n(codes, 256, 16);
  for (int code = 0; code < 16; code++) codes[uint8_t(w.table[code])] = code;
  worker.for_each(a.num_panels, [&](long index) {
    const uint16_t* dense = a.dense + index * size;
    int32_t& first = reinterpret_cast<int32_t*>(w.groups.data)[index];
    if (!w.data) return (void)(first = std::count_if(dense, dense + size, [&](uint16_t value) { return codes[value >> 8] == 16; }));
    uint32_t* exception = reinterpret_cast<uint32_t*>(w.supers.data) + first;
    uint8_t* panel = reinterpret_cast<uint8_t*>(w.panel<BFloat16>(index));
    for (long start = 0; start < size; start += 8) {
      const long step = start / kStepValues, half = step % 4 / 2;
      uint8_t* to = panel + step / 4 * kPackedBytes + start % kStepValues * 2 + step % 2 * 8;
      for (int i = 0; i < 8; i++) {
        const uint16_t value = dense[start + i], code = codes[value >> 8];
        to[half * kStepBytes + i] = value;
        to[2 * kStepBytes + i] |= code % 16 << 4 * half;
        if (code == 16) *exception++ = (start + i) << 8 | value >> 8;
      }
    }
    *exception = kNoException;
  });
}

void unpack_twelve_bits(const Weight& w, long index, uint16_t* to) {
  const uint32_t* exception = exceptions_of(w, index);
  unpack_depths(w.panel<BFloat16>(index), w.repeated_table(), exception, 0, w.depth<BFloat16>(), to);
}
