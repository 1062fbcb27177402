// Finds the leaves of rows, 512 at a time and without a branch.
//
// Count a tree's leaves from the left, and let from[j] be the rows in leaf j or a later one. A split over leaves a up
// to b, whose right side begins at leaf j, gives from[j] = from[b] | (from[a] & goes right). That is one vector
// operation for each split. Bit p of the Gray code changes at each j whose lowest set bit is p, so the XOR of those
// from[j] is that bit of every row's leaf.
#pragma once

#include <vector>

#include "conditions.h"
#include "scratch.h"

namespace hessboost {

class Forest {
 public:
  explicit Forest(const Trees& trees) : trees_(trees), conditions_(trees) {}

  Conditions& conditions() { return conditions_; }
  Index splits() const { return static_cast<Index>(splits_.size()); }

  void Add(Index tree) {
    struct Visit {
      int32_t target;
      Index depth, parent;
      bool is_right;
    };
    const Index first = splits();
    std::vector<int32_t> leaves;
    std::vector<Visit> visited;
    for (std::vector<Visit> waiting{{0, 0, -1, false}}; !waiting.empty();) {
      const Visit node = waiting.back();
      const auto before = static_cast<int32_t>(leaves.size());
      waiting.pop_back();
      if (node.is_right) splits_[node.parent].middle = before;
      if (node.target < 0 || node.depth >= trees_.Depth(tree) || splits() - first == trees_.splits) {
        leaves.push_back(trees_.Leaf(node.target));
        continue;
      }
      const Index split = tree * trees_.splits + std::min<Index>(node.target, trees_.splits - 1);
      waiting.push_back({trees_.right[split], node.depth + 1, splits(), true});
      waiting.push_back({trees_.left[split], node.depth + 1, splits(), false});
      splits_.push_back({before, 0, 0, conditions_.Add(split)});
      visited.push_back(node);
    }
    const auto count = static_cast<int32_t>(leaves.size());
    for (Index own = first; own < splits(); ++own) {
      const Visit& node = visited[own - first];
      splits_[own].end =
          own == first ? count : (node.is_right ? splits_[node.parent].end : splits_[node.parent].middle);
    }
    Index codes = 1;
    while (codes < count) codes *= 2;
    const auto table = static_cast<Index>(leaf_of_code_.size());
    leaf_of_code_.resize(table + codes);
    for (int32_t leaf = 0; leaf < count; ++leaf) leaf_of_code_[table + (leaf ^ leaf >> 1)] = leaves[leaf];
    laid_out_.push_back({tree, {first, splits()}, table});
  }

  // Calls `visit(tree, rows, leaf)` for each tree in order, for some blocks. `leaf(i)` is that of the block's row i.
  template <class Read, class Visit>
  void Walk(Range blocks, Index rows, const Read& read, const Visit& visit) const {
    const Scratch<RowSet> sets(conditions_.size()), from(trees_.splits + 2);
    RowInts codes;
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Range own{block * RowSet::kRows, std::min(rows, (block + 1) * RowSet::kRows)};
      conditions_.Test(own, read, sets.data());
      for (const Tree& tree : laid_out_) {
        const Split* first = splits_.data() + tree.splits.begin;
        Vectorised([=, &codes, sets = sets.data(), from = from.data()](auto vector) {
          FindCodes(vector, first, tree.splits.size(), sets, from, codes);
        });
        visit(tree.number, own, [&codes, table = &leaf_of_code_[tree.table]](Index row) { return table[codes[row]]; });
      }
    }
  }

 private:
  // It is over the leaves from `begin` up to `end`, and those from `middle` on are on its right.
  struct Split {
    int32_t begin, middle, end;
    Conditions::Pair right;
  };
  struct Tree {
    Index number;
    Range splits;
    Index table;
  };

  template <class Vector>
  HESSBOOST_INLINE static void FindCodes(Vector /*type*/, const Split* splits, Index count, const RowSet* sets,
                                         RowSet* from, RowInts& codes) {
    from[0].words.fill(-1);
    from[count + 1].words.fill(0);
    for (Index number = 0; number < count; ++number) {
      const Split split = splits[number];
      for (Index word = 0; word < RowSet::kWords; word += Vector::kSize) {
        const auto of = [word](const RowSet& set) -> auto& { return VectorAt<Vector>(set.words[word]); };
        const auto right = of(sets[split.right.present]) | of(sets[split.right.missing]);
        of(from[split.middle]) = of(from[split.end]) | (of(from[split.begin]) & right);
      }
    }
    constexpr Index kAtOnce = 8;
    for (Index word = 0; word < RowSet::kWords; word += Vector::kSize) {
      typename Vector::Ints planes[32] = {};
      int bits = 0;
      for (; Index{1} << bits <= count; ++bits) {
        typename Vector::Ints plane{};
        for (Index leaf = Index{1} << bits; leaf <= count; leaf += Index{2} << bits) {
          plane ^= VectorAt<Vector>(from[leaf].words[word]);
        }
        planes[bits] = plane;
      }
      for (Index first = 0; first < 32; first += kAtOnce) {
        typename Vector::Ints own[kAtOnce] = {};
        for (int bit = 0; bit < bits; ++bit) {
          const auto plane = planes[bit] >> first;
          for (int k = 0; k < kAtOnce; ++k) own[k] = (plane & 1 << k) != 0 ? own[k] | 1 << bit : own[k];
        }
        for (int k = 0; k < kAtOnce; ++k) VectorAt<Vector>(codes[(first + k) * RowSet::kWords + word]) = own[k];
      }
    }
  }

  const Trees& trees_;
  Conditions conditions_;
  std::vector<Split> splits_;
  std::vector<int32_t> leaf_of_code_;
  std::vector<Tree> laid_out_;
};

// Calls `visit` as `Forest::Walk` does, for the `chosen` trees. `read(feature, rows, keys)` writes those rows' keys.
template <class Read, class Visit>
void WalkForest(Team& team, const Trees& trees, const std::vector<Index>& chosen, Index rows, const Read& read,
                const Visit& visit) {
  // Laying a split out takes as long as a few rows take to pass one.
  constexpr Index kStepsPerSplit = 4, kGrain = 1 << 12, kSplitsAtOnce = 1 << 16;
  Index steps = 0;
  for (const Index tree : chosen) steps += trees.Depth(tree);
  if (rows < RowSet::kRows && rows * steps <= kStepsPerSplit * trees.splits * static_cast<Index>(chosen.size())) {
    const Index parts = std::min(rows, team.Parts(rows * steps, kGrain));
    return team.Run(parts, [&](Index part) {
      const Range own = Range{0, rows}.Part(part, parts);
      for (const Index tree : chosen) {
        visit(tree, own, [&](Index i) {
          return trees.Walk(tree, [&](int32_t feature) {
            int32_t key = 0;
            read(feature, Range{own.begin + i, own.begin + i + 1}, &key);
            return key;
          });
        });
      }
    });
  }
  const Range blocks{0, CeilDiv(rows, RowSet::kRows)};
  for (auto next = chosen.begin(); next != chosen.end();) {
    Forest forest(trees);
    while (next != chosen.end() && forest.splits() < kSplitsAtOnce) forest.Add(*next++);
    forest.conditions().Sort();
    // More jobs than threads, so that one that starts late leaves the others no long wait.
    const Index threads = team.Parts(blocks.end * (forest.splits() + RowSet::kRows), kGrain);
    const Index jobs = std::min(blocks.end, 8 * threads);
    team.Run(jobs, [&](Index job) { forest.Walk(blocks.Part(job, jobs), rows, read, visit); }, threads);
  }
}

}  // namespace hessboost
