// Grows a whole tree from the other operations, one split at a time. It gives the tree of hessboost_jax/_grower.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

#include "categories.h"
#include "feature_sampling.h"
#include "sparse_rows.h"

namespace hessboost {

struct Feature {
  int32_t field, bins, sign;
  bool categorical;
};

// What all the trees of a call share.
struct Plan {
  Rows rows;
  // If there are any, `rows` has only their count.
  SparseRows sparse;
  std::vector<Feature> features;
  // bool[sets, features], the interaction constraints.
  const bool* sets;
  Index num_sets;
  Formula formula;
  bool depthwise;
  Index leaves, category_words;
};

// `TreeInputs` and `TreeParams`.
struct TreeInputs {
  Values values;
  const bool* active;
  Limits limits;
  CategoryRules categories;
  float tree_share, depth_share, node_share;
  uint32_t tree_seed, depth_seed, node_seed;
  int32_t max_leaves, max_depth;
};

// The rows of `BinnedTree`, and each row's leaf. All but the last start as zeros.
struct Tree {
  struct SplitRecord {
    int32_t feature, cut, left, right;
    float gain;
  }* splits;
  struct LeafRecord {
    int32_t rows;
    float low, high;
    int32_t uses_cat_l2, depth;
  }* leaves;
  int32_t *categories, *num_leaves, *leaf_of_row;
};

class Grower {
 public:
  Grower(Team& team, const Plan& plan, const TreeInputs& inputs, const Tree& tree)
      : team_(team), plan_(plan), inputs_(inputs), tree_(tree), list_(plan.rows.count, 3), router_(plan.sparse) {
    std::vector<int32_t> every(plan.features.size());
    std::iota(every.begin(), every.end(), 0);
    std::vector<uint8_t> sampled(every.size(), 1);
    Subsample(sampled, every, inputs.tree_share, inputs.tree_seed);
    for (const int32_t feature : every) {
      // A sparse row lists its cells in a histogram of all the features.
      if (sampled[feature] == 0 && !plan.sparse) continue;
      features_.push_back(feature);
      in_tree_.push_back(sampled[feature]);
      shape_.Add(plan.features[feature].field, plan.features[feature].bins);
    }
  }

  void Grow() {
    const Index most = std::min<Index>(inputs_.max_leaves, plan_.leaves);
    Node& root = MakeRoot();
    if (most > 1 && root.rows.size() > 0) Search(root, nullptr);
    int32_t splits = 0;
    for (; splits + 1 < most && !frontier_.empty(); ++splits) {
      Node& parent = nodes_[-frontier_.top().second];
      frontier_.pop();
      const auto [left, right] = Divide(parent, splits);
      if (left->depth < inputs_.max_depth && splits + 2 < most) {
        Node* const smaller = right->rows.size() < left->rows.size() ? right : left;
        Node* const larger = smaller == left ? right : left;
        larger->histogram = std::move(parent.histogram);
        Search(*smaller, larger);
      }
      parent.histogram = {};
    }
    *tree_.num_leaves = splits + 1;
    WriteLeaves();
  }

 private:
  struct Node {
    int32_t number = 0, leaf = 0, depth = 0, uses_cat_l2 = 0;
    uint32_t path = 0;
    // Its ranges of the list: the rows that take part, and those that only need a leaf.
    Range rows, idle;
    Limits limits{};
    // The interaction sets that hold every feature on its path.
    std::vector<Index> sets;
    // Where its parent's record names it.
    int32_t* link = nullptr;
    Scratch<Cell> histogram;
    std::vector<Cell> total;
    Split best;
    bool is_leaf = true;
  };

  Index pairs() const { return inputs_.values.pairs; }
  int32_t* spare() const { return &list_[plan_.rows.count]; }
  Sums Cells(const Node& node, Index column) const {
    return {&node.histogram[shape_[column].cells.begin], shape_.stride()};
  }

  Node& AddNode(Range rows, Range idle, const Limits& limits) {
    Node& node = nodes_.emplace_back();
    node.number = static_cast<int32_t>(nodes_.size() - 1);
    node.rows = rows;
    node.idle = idle;
    node.limits = limits;
    node.limits.min_share = Div(inputs_.limits.min_share, static_cast<float>(std::max<Index>(rows.size(), 1)));
    return node;
  }

  Node& MakeRoot() {
    const Range all{0, plan_.rows.count};
    const Index parts = team_.Parts(all.size(), kRoutingGrain);
    team_.Run(parts, [&](Index part) {
      const Range own = all.Part(part, parts);
      std::iota(list_.data() + own.begin, list_.data() + own.end, static_cast<int32_t>(own.begin));
    });
    const auto is_active = [active = inputs_.active](Index row) { return active[row]; };
    const bool has_idle = all.end > 0 && std::memchr(inputs_.active, 0, all.end) != nullptr;
    const Index middle = has_idle ? PartitionBy(team_, list_.data(), all, spare(), is_active) : all.end;
    Node& root = AddNode({0, middle}, {middle, all.end}, inputs_.limits);
    root.sets.resize(plan_.num_sets);
    std::iota(root.sets.begin(), root.sets.end(), 0);
    return root;
  }

  // A flag for each column; or none, if each side would need over half of the node's Hessian.
  std::vector<uint8_t> Candidates(const Node* node) const {
    if (node == nullptr || node->limits.min_share > 0.501F) return {};
    std::vector<uint8_t> chosen = in_tree_;
    Subsample(chosen, features_, inputs_.depth_share, Draw(inputs_.depth_seed, node->depth));
    for (size_t k = 0; plan_.num_sets > 0 && k < features_.size(); ++k) {
      const auto holds = [&](Index set) { return Holds(set, features_[k]); };
      if (std::none_of(node->sets.begin(), node->sets.end(), holds)) chosen[k] = 0;
    }
    Subsample(chosen, features_, inputs_.node_share, Draw(inputs_.node_seed, node->path));
    return chosen;
  }

  bool Holds(Index set, int32_t feature) const { return plan_.sets[set * plan_.features.size() + feature]; }

  // Builds the histogram of `smaller`, takes it from the parent's in `larger`, and ranks both by their best splits.
  void Search(Node& smaller, Node* larger) {
    const std::array<Node*, 2> nodes{&smaller, larger};
    const std::array candidates{Candidates(&smaller), Candidates(larger)};
    std::vector<std::array<Split, 2>> found(team_.size());
    const auto search = [&](Index slice, Range columns) {
      if (columns.size() == 0) return;
      if (larger != nullptr) {
        Cell* parent = larger->histogram.data();
        Combine(parent, smaller.histogram.data(), shape_, pairs(), shape_.Cells(columns), std::minus<>());
      }
      for (int side = 0; side < 2; ++side) {
        if (candidates[side].empty()) continue;
        // Every feature's bins add up to the node's total, so each thread can find that for itself.
        auto total = Total(Cells(*nodes[side], columns.begin), shape_[columns.begin].cells.size(), pairs());
        found[slice][side] = BestSplit(*nodes[side], total.data(), columns, candidates[side]);
        if (columns.begin == 0) nodes[side]->total = std::move(total);
      }
    };
    if (!candidates[0].empty() || !candidates[1].empty()) {
      smaller.histogram = Scratch<Cell>(pairs(), shape_.stride());
      const auto build = [&](const auto& rows) {
        BuildHistogram(team_, rows, inputs_.values, list_.data(), smaller.rows, shape_, smaller.histogram.data(),
                       search);
      };
      plan_.sparse ? build(plan_.sparse) : build(plan_.rows);
    }
    for (int side = 0; side < 2 && nodes[side] != nullptr; ++side) {
      Node& node = *nodes[side];
      for (const auto& each : found) node.best.Improve(each[side]);
      if (node.best.gain > 0) {
        frontier_.emplace(plan_.depthwise ? 0 : node.best.gain, -node.number);
      } else {
        node.histogram = {};
      }
    }
  }

  // Here a split's `feature` is its column of the histogram.
  Split BestSplit(const Node& node, const Cell* total, Range columns, const std::vector<uint8_t>& candidates) const {
    CutSearch cuts(plan_.formula, node.limits, total);
    std::optional<SubsetSearch> subsets;
    Split best;
    for (auto column = static_cast<int32_t>(columns.begin); column < columns.end; ++column) {
      if (candidates[column] == 0) continue;
      if (plan_.sparse && pairs() == 1) {
        // One side of any split has only unusual bins, and most sparse features have too few rows in those.
        const Cell unusual = total[0] - Cells(node, column).At(plan_.sparse.features[column].usual_bin)[0];
        if (Second(unusual) <= 0 || static_cast<float>(Second(unusual)) < cuts.least_weight()) continue;
      }
      const Feature& feature = plan_.features[features_[column]];
      if (feature.categorical) {
        if (!subsets) subsets.emplace(plan_.formula, node.limits, total, node.rows.size(), inputs_.categories);
        best.Improve(subsets->Best(column, Cells(node, column), feature.bins));
      } else {
        cuts.Add(column, Cells(node, column), feature.bins, static_cast<float>(feature.sign));
      }
    }
    best.Improve(cuts.Best());
    return best;
  }

  // Records the node's best split under this number, and returns what it does with rows.
  Rule WriteSplit(const Node& node, int32_t number) {
    const auto [gain, column, cut] = node.best;
    const Feature& feature = plan_.features[features_[column]];
    tree_.splits[number] = {features_[column], cut, 0, 0, gain};
    if (node.link != nullptr) *node.link = number;
    if (!feature.categorical) return {cut >> 1, (cut & 1) != 0};
    int32_t* set = tree_.categories + number * plan_.category_words;
    SubsetSearch subsets(plan_.formula, node.limits, node.total.data(), node.rows.size(), inputs_.categories);
    subsets.Best(column, Cells(node, column), feature.bins);
    subsets.ForEachLeft([&](Index bin) { set[bin >> 5] |= static_cast<int32_t>(1U << (bin & 31)); });
    return {0, false, set, plan_.category_words};
  }

  // Where the left child's part of each of the node's ranges ends.
  std::pair<Index, Index> Route(const Node& node, int32_t feature, Rule rule) {
    const auto both = [&](const auto& partition) { return std::pair{partition(node.rows), partition(node.idle)}; };
    if (plan_.sparse) {
      const auto goes_left = router_.Choose(feature, rule);
      return both([&](Range range) { return PartitionBy(team_, list_.data(), range, spare(), goes_left); });
    }
    const Column column = plan_.rows[plan_.features[feature].field];
    return both([&](Range range) { return Partition(team_, list_.data(), range, spare(), column, rule); });
  }

  std::pair<Node*, Node*> Divide(Node& parent, int32_t number) {
    const Rule rule = WriteSplit(parent, number);
    Tree::SplitRecord& split = tree_.splits[number];
    const Feature& feature = plan_.features[split.feature];
    const auto [middle, idle] = Route(parent, split.feature, rule);
    const std::array children{&AddNode({parent.rows.begin, middle}, {parent.idle.begin, idle}, parent.limits),
                              &AddNode({middle, parent.rows.end}, {idle, parent.idle.end}, parent.limits)};
    for (int side = 0; side < 2; ++side) {
      Node& child = *children[side];
      child.leaf = side == 0 ? parent.leaf : number + 1;
      child.link = side == 0 ? &split.left : &split.right;
      *child.link = ~child.leaf;
      child.depth = parent.depth + 1;
      child.path = Draw(parent.path, side);
      child.uses_cat_l2 = feature.categorical ? split.cut >> 1 : 0;
      for (const Index set : parent.sets) {
        if (Holds(set, split.feature)) child.sets.push_back(set);
      }
    }
    if (feature.sign != 0 && !feature.categorical) {
      const Sums cells = Cells(parent, parent.best.feature);
      const float between = Middle(plan_.formula, parent.limits, cells, parent.total.data(), split.cut);
      children[feature.sign > 0 ? 0 : 1]->limits.high = between;
      children[feature.sign > 0 ? 1 : 0]->limits.low = between;
    }
    parent.is_leaf = false;
    return {children[0], children[1]};
  }

  void WriteLeaves() {
    for (const Node& node : nodes_) {
      if (!node.is_leaf) continue;
      const auto rows = static_cast<int32_t>(node.rows.size());
      tree_.leaves[node.leaf] = {rows, node.limits.low, node.limits.high, node.uses_cat_l2, node.depth};
    }
    // Each job writes the rows of one stretch, which stays in its cache. Every leaf's list is in rising order.
    const Range all{0, plan_.rows.count};
    const Index parts = std::max(team_.Parts(all.size(), kRoutingGrain), all.size() >> 16);
    team_.Run(parts, [&](Index part) {
      const Range own = all.Part(part, parts);
      for (const Node& node : nodes_) {
        if (!node.is_leaf) continue;
        for (const Range listed : {node.rows, node.idle}) {
          const int32_t *begin = list_.data() + listed.begin, *end = list_.data() + listed.end, leaf = node.leaf;
          for (begin = std::lower_bound(begin, end, own.begin); begin < end && *begin < own.end; ++begin) {
            tree_.leaf_of_row[*begin] = leaf;
          }
        }
      }
    });
  }

  Team& team_;
  const Plan& plan_;
  TreeInputs inputs_;
  Tree tree_;
  // For each column of a histogram, its feature and whether the tree has sampled that.
  std::vector<int32_t> features_;
  std::vector<uint8_t> in_tree_;
  Shape shape_;
  // The rows by node, and then the spare room of a partition.
  Scratch<int32_t> list_;
  SparseRouter router_;
  std::deque<Node> nodes_;
  // Gains and negated numbers, so that of equal gains the earliest node comes first.
  std::priority_queue<std::pair<float, int32_t>> frontier_;
};

}  // namespace hessboost
