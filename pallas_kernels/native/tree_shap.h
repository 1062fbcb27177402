// TreeSHAP by quadrature, for blocks of rows. hessboost_jax/_explain/tree_shap.py explains the method.
#pragma once

#include <array>
#include <vector>

#include "trees.h"

namespace hessboost {

constexpr Index kShapRows = 32;

// What `Splits` of hessboost_jax/_explain/splits.py adds to a tree, for one split.
struct ShapSplit {
  float left_value, right_value, share, passed;
  int32_t earlier, earlier_left;
};

struct Quadrature {
  const float *points, *weights;
  Index size;
};

// One tree at a time. A split is numbered after its parent, so one loop goes down the tree and one goes up.
class TreeShap {
 public:
  explicit TreeShap(const Trees& trees)
      : trees_(trees), side_(trees.splits), pull_(trees.splits), effect_(trees.splits), store_(trees.splits) {}

  void Start(Index tree, const ShapSplit* splits, Index count, Quadrature rule) {
    first_ = tree * trees_.splits;
    splits_ = splits + first_;
    count_ = count;
    points_ = rule.size;
    terms_.clear();
    for (Index point = 0; point < points_; ++point) {
      for (Index split = 0; split < count; ++split) {
        const float t = rule.points[point], passed = splits_[split].passed, scale = 1 / (t + (1 - t) * passed);
        terms_.push_back({t * scale, rule.weights[point] * passed * scale * scale});
      }
    }
  }

  // Adds the tree's values to `total` for `keys`. Both are [features, kShapRows].
  HESSBOOST_INLINE void Add(const int32_t* keys, float* total) {
    for (Index split = 0; split < count_; ++split) FindPull(split, keys + trees_.Feature(first_ + split) * kShapRows);
    for (Index point = 0; point < points_ && count_ > 0; ++point) {
      store_[0].fill(1);
      for (Index split = 0; split < count_; ++split) Down(split, terms_[point * count_ + split]);
      for (Index split = count_ - 1; split >= 0; --split) Up(split, terms_[point * count_ + split]);
    }
    for (Index split = 0; split < count_; ++split) {
      float* __restrict own = total + trees_.Feature(first_ + split) * kShapRows;
      for (Index row = 0; row < kShapRows; ++row) own[row] += pull_[split][row] * effect_[split][row];
    }
  }

 private:
  struct alignas(64) Block : std::array<float, kShapRows> {};
  struct Term {
    float known, slope;
  };

  bool IsBelow(Index child, Index split) const { return child > split && child < count_; }

  HESSBOOST_INLINE void FindPull(Index split, const int32_t* keys) {
    const ShapSplit own = splits_[split];
    Block side;
    if (trees_.HasSet(first_ + split)) {
      for (Index row = 0; row < kShapRows; ++row) side[row] = trees_.GoesRight(first_ + split, keys[row]) ? -1 : 1;
    } else {
      const int32_t threshold = trees_.threshold[first_ + split];
      const float missing = trees_.missing_left[first_ + split] ? 1 : -1;
      for (Index row = 0; row < kShapRows; ++row) {
        const float present = keys[row] > threshold ? -1 : 1;
        side[row] = keys[row] == kMissingKey ? missing : present;
      }
    }
    if (own.earlier >= 0 && own.earlier < split) {
      const float wanted = own.earlier_left != 0 ? 1 : -1;
      for (Index row = 0; row < kShapRows; ++row) side[row] = side_[own.earlier][row] == wanted ? side[row] : 0;
    }
    side_[split] = side;
    for (Index row = 0; row < kShapRows; ++row) side[row] = side[row] > 0 ? 1 - own.share : side[row] * own.share;
    pull_[split] = side;
    effect_[split].fill(0);
  }

  // The store has each split's chance of being reached, until the pass up puts its mean in that place.
  HESSBOOST_INLINE void Down(Index split, Term term) {
    const float share = splits_[split].share;
    Block left, right;
    for (Index row = 0; row < kShapRows; ++row) {
      const float chance = share + pull_[split][row] * term.known;
      left[row] = store_[split][row] * chance;
      right[row] = store_[split][row] * (1 - chance);
    }
    if (const Index child = trees_.left[first_ + split]; IsBelow(child, split)) store_[child] = left;
    if (const Index child = trees_.right[first_ + split]; IsBelow(child, split)) store_[child] = right;
  }

  HESSBOOST_INLINE void Up(Index split, Term term) {
    const ShapSplit own = splits_[split];
    const auto mean = [&](Index child, float value, Block& leaf) -> const float* {
      if (IsBelow(child, split)) return store_[child].data();
      leaf.fill(value);
      return leaf.data();
    };
    Block left_leaf, right_leaf;
    const float* __restrict left = mean(trees_.left[first_ + split], own.left_value, left_leaf);
    const float* __restrict right = mean(trees_.right[first_ + split], own.right_value, right_leaf);
    float* __restrict stored = store_[split].data();
    float* __restrict effect = effect_[split].data();
    for (Index row = 0; row < kShapRows; ++row) {
      const float gap = left[row] - right[row];
      effect[row] += term.slope * stored[row] * gap;
      stored[row] = right[row] + (own.share + pull_[split][row] * term.known) * gap;
    }
  }

  Trees trees_;
  const ShapSplit* splits_ = nullptr;
  Index first_ = 0, count_ = 0, points_ = 0;
  std::vector<Term> terms_;
  // 1 where a value goes left, -1 where it goes right, and 0 where it left the path earlier.
  std::vector<Block> side_;
  std::vector<Block> pull_, effect_, store_;
};

}  // namespace hessboost
