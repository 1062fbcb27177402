// Sums of floats by leaf, as three 16-bit digits each.
#pragma once

#include <array>
#include <vector>

#include "team.h"

namespace hessboost {

// Takes the next digit off `x`, as `digits` of hessboost_jax/_numerics/sums.py does. That flushes its products, but
// what would be flushed has no digit either way.
inline int32_t TakeDigit(float& x) {
  const auto digit = static_cast<int32_t>(x);
  x = (x - static_cast<float>(digit)) * 65536;
  return digit;
}

// Writes int32[2, 3, leaves]: the sums over `rows` of the digits of the two arrays, each times its factor.
inline void SumLeaves(const int32_t* leaf, const float* first, const float* second, std::array<float, 2> factors,
                      Range rows, Index leaves, int32_t* sums) {
  constexpr Index kChunk = 256;
  std::vector<std::array<Cell, 3>> cells(leaves);
  std::array<std::array<Cell, kChunk>, 3> added;
  for (Index begin = rows.begin; begin < rows.end; begin += kChunk) {
    const Index count = std::min(kChunk, rows.end - begin);
    Vectorised([&added, factors, count, a = first + begin, b = second + begin](auto /*vector*/) {
      for (Index i = 0; i < count; ++i) {
        float low = WithinInt32(a[i] * factors[0]), high = WithinInt32(b[i] * factors[1]);
        for (int digit = 0; digit < 3; ++digit) added[digit][i] = Join(TakeDigit(low), TakeDigit(high));
      }
    });
    for (Index i = 0; i < count; ++i) {
      auto& own = cells[std::min<uint64_t>(leaf[begin + i], leaves - 1)];
      for (int digit = 0; digit < 3; ++digit) own[digit] += added[digit][i];
    }
  }
  for (Index number = 0; number < leaves; ++number) {
    for (int digit = 0; digit < 3; ++digit) {
      sums[digit * leaves + number] = First(cells[number][digit]);
      sums[(3 + digit) * leaves + number] = Second(cells[number][digit]);
    }
  }
}

}  // namespace hessboost
