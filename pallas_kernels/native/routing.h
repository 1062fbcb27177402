// Sends rows to the two sides of a split.
#pragma once

#include <array>
#include <numeric>
#include <vector>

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
    int32_t *const left = (part == 0 ? rows : lefts) + own.begin, *const right = rights + own.begin;
    const int32_t* const from = rows + own.begin;
    Index count = 0;
    for (Index first = 0; first < own.size(); first += kChunk) {
      // All the bins are read before any row is moved, so that their cache misses overlap.
      std::array<uint8_t, kChunk> sides;
      const Index size = std::min(kChunk, own.size() - first);
      for (Index i = 0; i < size; ++i) sides[i] = test(from[first + i]);
      for (Index i = 0; i < size; ++i) {
        // Both sides get every row, and only one keeps it, as a branch would be mispredicted half the time.
        left[count] = right[first + i - count] = from[first + i];
        count += sides[i];
      }
    }
    before[part + 1] = count;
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
  if (rule.set != nullptr) return by([=](Index row) { return rule.IsInSet(*column.Place(row)); });
  return by([=](Index row) { return rule.IsBelowCut(*column.Place(row)); });
}

}  // namespace hessboost
