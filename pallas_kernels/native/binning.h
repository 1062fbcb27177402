// Finds keys in sorted tables.
#pragma once

#include <array>

#include "team.h"

namespace hessboost {

// For `rows` of `keys`, int32[rows, columns], how many entries of the column's table are below each. The tables are
// int32[columns, size].
inline void CountBelow(const int32_t* tables, Index size, const int32_t* keys, Index columns, Range rows,
                       int32_t* counts) {
  // Several binary searches take their steps together, so that none waits for its own loads.
  constexpr Index kAtOnce = 8, kBlock = 256;
  for (Index block = rows.begin; block < rows.end; block += kBlock) {
    const Index end = std::min(rows.end, block + kBlock);
    for (Index column = 0; column < columns; ++column) {
      const int32_t* table = tables + column * size;
      // No key is above the padding, and a column of few values is mostly that.
      const Index used = std::lower_bound(table, table + size, kBeyondKey) - table;
      for (Index first = block; first < end; first += kAtOnce) {
        std::array<int32_t, kAtOnce> key;
        std::array<Index, kAtOnce> count{};
        for (Index k = 0; k < kAtOnce; ++k) key[k] = keys[std::min(first + k, end - 1) * columns + column];
        for (Index choices = used + 1; choices > 1; choices -= choices / 2) {
          const Index half = choices / 2;
          for (Index k = 0; k < kAtOnce; ++k)
            count[k] += half & -static_cast<Index>(table[count[k] + half - 1] < key[k]);
        }
        for (Index k = 0; k < kAtOnce; ++k) {
          counts[std::min(first + k, end - 1) * columns + column] = static_cast<int32_t>(count[k]);
        }
      }
    }
  }
}

}  // namespace hessboost
