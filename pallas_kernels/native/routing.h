// Sends rows to the two sides of a split.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "rows.h"
#include "team.h"

namespace hessboost {

// Which bins go left. A categorical split has a set of them; a numeric one has none.
struct Rule {
  int32_t last_left;
  bool missing_left;
  const int32_t* set = nullptr;
  Index set_words = 0;

  bool IsInSet(int32_t bin) const { return ((set[std::min<Index>(bin >> 5, set_words - 1)] >> (bin & 31)) & 1) != 0; }
  bool IsBelowCut(int32_t bin) const {
    // Taking 1 from every bin wraps the missing values round to the top.
    const uint32_t shift = missing_left ? 0 : 1;
    return static_cast<int64_t>(bin - shift) <= static_cast<int64_t>(last_left) - shift;
  }
  bool GoesLeft(int32_t bin) const { return set != nullptr ? IsInSet(bin) : IsBelowCut(bin); }
};

constexpr Index kRoutingGrain = 1 << 12;

// The next free place on each side. Rows may be written up to where they were read from.
struct Sides {
  int32_t *left, *right;

  void Deal(const int32_t* rows, const uint8_t* goes_left, Index count) {
    Index i = 0;
#ifdef __x86_64__
    if (Lanes() == 16) i = DealVectors(rows, goes_left, count);
#endif
    for (; i < count; ++i) {
      // Both sides get every row, and only one keeps it, as a branch would be mispredicted half the time.
      *left = *right = rows[i];
      left += goes_left[i];
      right += 1 - goes_left[i];
    }
  }

#ifdef __x86_64__
  // No compiler finds the instruction that compresses a vector. Returns the rows that it has dealt.
  __attribute__((target("avx512f,avx512vl,avx512bw,popcnt"))) Index DealVectors(const int32_t* rows,
                                                                                const uint8_t* goes_left, Index count) {
    Sides next = *this;
    Index i = 0;
    for (; i + 16 <= count; i += 16) {
      const __m128i flags = _mm_loadu_si128(reinterpret_cast<const __m128i*>(goes_left + i));
      const __mmask16 mask = _mm_test_epi8_mask(flags, flags);
      const __m512i own = _mm512_loadu_si512(rows + i);
      _mm512_storeu_si512(next.left, _mm512_mask_compress_epi32(own, mask, own));
      _mm512_storeu_si512(next.right, _mm512_mask_compress_epi32(own, ~mask, own));
      next.left += __builtin_popcount(mask);
      next.right += 16 - __builtin_popcount(mask);
    }
    *this = next;
    return i;
  }
#endif
};

// Reorders a range of `list`, with the rows for which `goes_left(row)` first, and returns where those end. Each side
// keeps its order, so that later passes read memory forwards. `spare` has room for twice the range.
template <class GoesLeft>
Index PartitionBy(Team& team, int32_t* list, Range range, int32_t* spare, const GoesLeft& goes_left) {
  const Index parts = team.Parts(range.size(), kRoutingGrain);
  constexpr Index kChunk = 256;
  const Range all{0, range.size()};
  int32_t *const rows = list + range.begin, *const lefts = spare, *const rights = spare + all.end;
  std::vector<Index> before(parts + 1);
  team.Run(parts, [&](Index part) {
    const Range own = all.Part(part, parts);
    const GoesLeft test = goes_left;
    // The first part's left rows can go straight to their places.
    int32_t* const left = (part == 0 ? rows : lefts) + own.begin;
    Sides sides{left, rights + own.begin};
    for (const int32_t *from = rows + own.begin, *const end = rows + own.end; from < end;) {
      // All the bins are read before any row is moved, so that their cache misses overlap.
      std::array<uint8_t, kChunk> flags;
      const Index size = std::min<Index>(kChunk, end - from);
#pragma GCC unroll 4
      for (Index i = 0; i < size; ++i) flags[i] = test(from[i]);
      sides.Deal(from, flags.data(), size);
      from += size;
    }
    before[part + 1] = sides.left - left;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  team.Run(parts, [&](Index part) {
    const Range own = all.Part(part, parts);
    const Index count = before[part + 1] - before[part];
    if (part > 0) std::copy_n(lefts + own.begin, count, rows + before[part]);
    std::copy_n(rights + own.begin, own.size() - count, rows + before[parts] + own.begin - before[part]);
  });
  return range.begin + before[parts];
}

inline Index Partition(Team& team, int32_t* list, Range range, int32_t* spare, Column column, Rule rule) {
  const auto by = [&](const auto& goes_left) { return PartitionBy(team, list, range, spare, goes_left); };
  if (column.wide) return by([=](Index row) { return rule.GoesLeft(column[row]); });
  if (rule.set == nullptr) return by([=](Index row) { return rule.IsBelowCut(*column.Place(row)); });
  std::array<bool, 256> listed;
  for (int32_t bin = 0; bin < 256; ++bin) listed[bin] = rule.IsInSet(bin);
  return by([column, &listed](Index row) { return listed[*column.Place(row)]; });
}

}  // namespace hessboost
