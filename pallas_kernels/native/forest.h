// Walks rows through trees. Indices that a damaged model holds are clamped, as XLA clamps them.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "routing.h"
#include "scratch.h"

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

// Some trees, laid out for blocks of rows to go down them a level at a time, with no branch.
//
// A block holds a line of keys for each feature in use. A split that sends missing values right reads a line with 1
// taken from every key, which wraps the missing key round to the top.
class Forest {
 public:
  static constexpr Index kRows = 128;
  using Leaves = std::array<int32_t, kRows>;

  struct Line {
    int32_t feature, shift;
  };

  Forest(const Trees& trees, const std::vector<Index>& chosen) : trees_(trees) {
    for (const Index tree : chosen) LayOut(tree);
  }

  const std::vector<Line>& lines() const { return lines_; }

  // Finds the leaves of a block, int32[lines, kRows], in the tree at this place of `chosen`.
  void Descend(Index place, const int32_t* block, Leaves& leaves) const {
    const Node* nodes = &nodes_[starts_[place].node];
    Leaves at{};
    for (Index number = starts_[place].level; number < starts_[place + 1].level; ++number) {
      const Level& level = levels_[number];
      if (level.has_sets) {
        for (Index row = 0; row < kRows; ++row) at[row] = StepWithSets(nodes[at[row]], block + row);
      } else if (level.splits.size() <= most_swept_) {
        // With few splits, trying each on all rows with vectors is quicker than looking up each row's own.
        for (Index split = level.splits.begin; split < level.splits.end; ++split) {
          const int32_t own = splits_[split];
          const Node node = nodes[own];
          const int32_t* keys = block + node.line;
          for (Index row = 0; row < kRows; ++row) {
            const int32_t child = node.child + static_cast<int32_t>(keys[row] > node.threshold);
            at[row] = at[row] == own ? child : at[row];
          }
        }
      } else {
        Step(nodes, block, at);
      }
    }
    Name(nodes, at, leaves);
  }

 private:
  // The right child follows the left. A leaf is its own child, and no key is above its threshold.
  struct Node {
    int32_t line, threshold, child;
    // A leaf's number; for a categorical split the complement of its place in `coded_`.
    int32_t leaf;
  };
  struct Level {
    Range splits;
    bool has_sets;
  };
  struct Start {
    Index node, level;
  };
  struct Coded {
    const int32_t* set;
    int32_t missing_right;
  };

  // These two stay out of `Vectorised`, whose emulated gathers are slower than plain loads.
  __attribute__((noinline)) static void Step(const Node* nodes, const int32_t* block, Leaves& at) {
#pragma GCC unroll 4
    for (Index row = 0; row < kRows; ++row) {
      const Node& node = nodes[at[row]];
      at[row] = node.child + static_cast<int32_t>(block[node.line + row] > node.threshold);
    }
  }
  __attribute__((noinline)) static void Name(const Node* nodes, const Leaves& at, Leaves& leaves) {
    for (Index row = 0; row < kRows; ++row) leaves[row] = nodes[at[row]].leaf;
  }

  int32_t StepWithSets(const Node& node, const int32_t* keys) const {
    const int32_t key = keys[node.line], level = std::max(key, 0);
    const Coded& coded = coded_[std::max(~node.leaf, 0)];
    const int32_t outside = ~coded.set[std::min<Index>(level >> 5, trees_.category_words - 1)] >> (level & 31);
    const int32_t by_set = key == kMissingKey ? coded.missing_right : outside;
    const int32_t is_coded = node.leaf >> 31;
    return node.child + (((by_set & is_coded) | (static_cast<int32_t>(key > node.threshold) & ~is_coded)) & 1);
  }

  int32_t LineOf(int32_t feature, int32_t shift) {
    const auto [entry, is_new] = line_numbers_.try_emplace(Index{2} * feature + shift, lines_.size());
    if (is_new) lines_.push_back({feature, shift});
    if (lines_.size() > kBeyondKey / kRows) throw std::bad_alloc();
    return static_cast<int32_t>(entry->second * kRows);
  }

  Node SplitNode(Index split, int32_t child) {
    const int32_t shift = trees_.missing_left[split] ? 0 : 1, threshold = trees_.threshold[split];
    if (trees_.HasSet(split)) {
      coded_.push_back({trees_.categories + split * trees_.category_words, shift});
      return {LineOf(trees_.Feature(split), 0), 0, child, -static_cast<int32_t>(coded_.size())};
    }
    // If the threshold would wrap too, all rows go right.
    if (threshold == kMissingKey && shift == 1) return {LineOf(trees_.Feature(split), 0), kBeyondKey, child + 1, 0};
    return {LineOf(trees_.Feature(split), shift), threshold - shift, child, 0};
  }

  void LayOut(Index tree) {
    // Each node's split, or the complement of its leaf, by level.
    std::vector<int32_t> targets{0};
    for (Index depth = 0, node = 0; node < static_cast<Index>(targets.size()); ++depth) {
      Level level{{static_cast<Index>(splits_.size()), static_cast<Index>(splits_.size())}, false};
      for (const auto end = static_cast<Index>(targets.size()); node < end; ++node) {
        const auto size = static_cast<int32_t>(targets.size());
        if (targets[node] < 0 || depth >= trees_.Depth(tree) || size > 2 * trees_.splits) {
          nodes_.push_back({0, kBeyondKey, static_cast<int32_t>(node), trees_.Leaf(targets[node])});
          continue;
        }
        const Index split = tree * trees_.splits + std::min<Index>(targets[node], trees_.splits - 1);
        nodes_.push_back(SplitNode(split, size));
        splits_.push_back(static_cast<int32_t>(node));
        ++level.splits.end;
        level.has_sets |= trees_.HasSet(split);
        targets.insert(targets.end(), {trees_.left[split], trees_.right[split]});
      }
      if (level.splits.size() > 0) levels_.push_back(level);
    }
    starts_.push_back({static_cast<Index>(nodes_.size()), static_cast<Index>(levels_.size())});
  }

  Trees trees_;
  Index most_swept_ = Lanes();
  std::vector<Line> lines_;
  std::unordered_map<Index, Index> line_numbers_;
  std::vector<Node> nodes_;
  std::vector<int32_t> splits_;
  std::vector<Coded> coded_;
  std::vector<Level> levels_;
  std::vector<Start> starts_{{0, 0}};
};

// Calls `visit(tree, rows, their leaves)` for the `chosen` trees in order, for each block of the rows.
// `read(feature, rows, keys)` writes those rows' keys.
template <class Read, class Visit>
void WalkForest(Team& team, const Trees& trees, const std::vector<Index>& chosen, Index rows, const Read& read,
                const Visit& visit) {
  constexpr Index kFewRows = 16, kGrain = 1 << 14;
  if (rows < kFewRows) {
    for (Index row = 0; row < rows; ++row) {
      for (const Index tree : chosen) {
        const int32_t leaf = trees.Walk(tree, [&](int32_t feature) {
          int32_t key = 0;
          read(feature, Range{row, row + 1}, &key);
          return key;
        });
        visit(tree, Range{row, row + 1}, &leaf);
      }
    }
    return;
  }
  if (chosen.empty()) return;
  const Forest forest(trees, chosen);
  const auto lines = static_cast<Index>(forest.lines().size()), count = static_cast<Index>(chosen.size());
  const Range blocks{0, CeilDiv(rows, Forest::kRows)};
  // More jobs than threads, so that one that starts late leaves the others no long wait.
  const Index threads = team.Parts(rows * (count + lines), kGrain), jobs = std::min(blocks.end, 8 * threads);
  const auto walk = [&](Index job) {
    std::vector<int32_t> block(lines * Forest::kRows);
    Forest::Leaves leaves;
    for (Range own = blocks.Part(job, jobs); own.size() > 0; ++own.begin) {
      const Range range{own.begin * Forest::kRows, std::min(rows, (own.begin + 1) * Forest::kRows)};
      for (Index line = 0; line < lines; ++line) {
        const auto [feature, shift] = forest.lines()[line];
        int32_t* keys = &block[line * Forest::kRows];
        read(feature, range, keys);
        for (Index i = 0; i < Forest::kRows; ++i)
          keys[i] = static_cast<int32_t>(static_cast<uint32_t>(keys[i]) - shift);
      }
      for (Index place = 0; place < count; ++place) {
        Vectorised([&] { forest.Descend(place, block.data(), leaves); });
        visit(chosen[place], range, leaves.data());
      }
    }
  };
  team.Run(jobs, walk, threads);
}

}  // namespace hessboost
