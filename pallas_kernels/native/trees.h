// A model's trees. Indices that a damaged model holds are clamped, as XLA clamps them.
#pragma once

#include "routing.h"

namespace hessboost {

// The arrays of `pallas_kernels.forest.Tree`, [trees, splits], and bool[features].
struct Trees {
  const int32_t *feature, *threshold;
  const bool* missing_left;
  const int32_t *left, *right, *categories, *depth;
  const bool* is_categorical;
  Index splits, category_words, features;

  int32_t Feature(Index split) const { return static_cast<int32_t>(std::min<uint64_t>(feature[split], features - 1)); }
  Index Depth(Index tree) const { return std::clamp<Index>(depth[tree], 0, splits); }
  int32_t Leaf(int32_t child) const { return static_cast<int32_t>(std::clamp<Index>(~child, 0, splits)); }
  bool HasSet(Index split) const { return category_words > 0 && is_categorical[Feature(split)]; }

  bool GoesRight(Index split, int32_t key) const {
    if (key == kMissingKey) return !missing_left[split];
    if (!HasSet(split)) return key > threshold[split];
    return !Rule{0, false, categories + split * category_words, category_words}.IsInSet(std::max(key, 0));
  }

  // The leaf of one row, whose `key(feature)` is given.
  template <class Key>
  int32_t Walk(Index tree, const Key& key) const {
    int32_t node = 0;
    for (Index level = Depth(tree); level > 0 && node >= 0; --level) {
      const Index split = tree * splits + std::min<Index>(node, splits - 1);
      node = GoesRight(split, key(Feature(split))) ? right[split] : left[split];
    }
    return Leaf(node);
  }
};

}  // namespace hessboost
