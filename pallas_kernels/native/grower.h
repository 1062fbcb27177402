// Grows a whole tree from the other operations, one split or one level at a time. It gives the tree of
// hessboost_jax/_grower.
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
  bool depthwise, symmetric, extra_trees;
  Index leaves, category_words;
};

// `TreeInputs` and `TreeParams`.
struct TreeInputs {
  Values values;
  const bool* active;
  Limits limits;
  CategoryRules categories;
  float tree_share, depth_share, node_share;
  float min_level_gain, noise;
  uint32_t tree_seed, depth_seed, node_seed, cut_seed;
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
    if (most > 1 && root.rows.size() > 0) plan_.symmetric ? GrowByLevels(root, most) : GrowByNodes(root, most);
    *tree_.num_leaves = splits_ + 1;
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

  std::optional<uint32_t> ExtraDraw(const Node& node, Index column) const {
    return plan_.extra_trees ? std::optional(FeatureDraw(node, column)) : std::nullopt;
  }
  uint32_t FeatureDraw(const Node& node, Index column) const {
    return Draw(Draw(inputs_.cut_seed, node.path), features_[column]);
  }

  void GrowByNodes(Node& root, Index most) {
    Search(root, nullptr);
    while (splits_ + 1 < most && !frontier_.empty()) {
      Node& parent = nodes_[-frontier_.top().second];
      frontier_.pop();
      if (plan_.features[features_[parent.best.feature]].categorical) {
        SubsetSearch subsets(plan_.formula, parent.limits, parent.total.data(), parent.rows.size(), inputs_.categories);
        const int32_t column = parent.best.feature;
        subsets.Best(column, Cells(parent, column), shape_[column].cells.size(), ExtraDraw(parent, column));
        KeepSet(subsets);
      }
      const auto children = Divide(parent);
      if (children[0]->depth < inputs_.max_depth && splits_ + 1 < most) {
        const auto [smaller, larger] = BySize(parent, children);
        Search(*smaller, larger);
      }
      parent.histogram = {};
    }
  }

  void GrowByLevels(Node& root, Index most) {
    const auto build = [&](Node& smaller, Node* larger) {
      Build(smaller, larger, [](Index /*slice*/, Range /*columns*/) {});
      for (Node* node : {&smaller, larger}) {
        if (node != nullptr) node->total = Total(Cells(*node, 0), shape_[0].cells.size(), pairs());
      }
    };
    build(root, nullptr);
    const std::vector<Cell> whole(root.histogram.data(), root.histogram.data() + pairs() * shape_.stride());
    for (std::vector<Node*> nodes{&root}, next; splits_ + static_cast<Index>(nodes.size()) < most; nodes.swap(next)) {
      Level level{plan_.formula, {}, {whole.data(), shape_.stride()}};
      for (const Node* node : nodes) level.nodes.push_back({node->limits, node->total.data(), Cells(*node, 0)});
      const Split best = BestOfLevel(level, *nodes[0]);
      if (best.gain <= 0) return;
      const bool goes_on = nodes[0]->depth + 1 < inputs_.max_depth;
      next.clear();
      for (Node* parent : nodes) {
        parent->best = best;
        parent->best.gain = std::max(best.gain / static_cast<float>(nodes.size()), 0x1p-103F);
        const auto children = Divide(*parent);
        next.insert(next.end(), children.begin(), children.end());
        if (goes_on) {
          const auto [smaller, larger] = BySize(*parent, children);
          build(*smaller, larger);
        }
        parent->histogram = {};
      }
      if (!goes_on) return;
    }
  }

  // The smaller child, and the larger, which takes over its parent's histogram.
  static std::pair<Node*, Node*> BySize(Node& parent, std::array<Node*, 2> children) {
    if (children[1]->rows.size() < children[0]->rows.size()) std::swap(children[0], children[1]);
    children[1]->histogram = std::move(parent.histogram);
    return {children[0], children[1]};
  }

  Node& AddNode(Range rows, Range idle, const Limits& limits) {
    Node& node = nodes_.emplace_back();
    node.number = static_cast<int32_t>(nodes_.size() - 1);
    node.rows = rows;
    node.idle = idle;
    node.limits = limits;
    const auto count = static_cast<float>(std::max<Index>(rows.size(), 1));
    const float smoothing = inputs_.limits.smoothing;
    node.limits.min_share = Div(inputs_.limits.min_share, count);
    node.limits.smoothing = Div(smoothing, count);
    node.limits.parent_share = node.number > 0 ? Div(smoothing, count + smoothing) : 0;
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

  // Builds the histogram of `smaller` and takes it from the parent's in `larger`. `finish` is as in `BuildHistogram`.
  template <class Finish>
  void Build(Node& smaller, Node* larger, const Finish& finish) {
    smaller.histogram = Scratch<Cell>(pairs(), shape_.stride());
    Cell* const own = smaller.histogram.data();
    const auto subtract = [&](Index slice, Range columns) {
      if (columns.size() == 0) return;
      if (larger != nullptr)
        Combine(larger->histogram.data(), own, shape_, pairs(), shape_.Cells(columns), std::minus<>());
      finish(slice, columns);
    };
    const auto build = [&](const auto& rows) {
      BuildHistogram(team_, rows, inputs_.values, list_.data(), smaller.rows, shape_, own, subtract);
    };
    plan_.sparse ? build(plan_.sparse) : build(plan_.rows);
  }

  // Builds the histograms of two siblings, and ranks both by their best splits.
  void Search(Node& smaller, Node* larger) {
    const std::array<Node*, 2> nodes{&smaller, larger};
    const std::array candidates{Candidates(&smaller), Candidates(larger)};
    std::vector<std::array<Split, 2>> found(team_.size());
    const auto search = [&](Index slice, Range columns) {
      for (int side = 0; side < 2; ++side) {
        if (candidates[side].empty()) continue;
        // Every feature's bins add up to the node's total, so each thread can find that for itself.
        auto total = Total(Cells(*nodes[side], columns.begin), shape_[columns.begin].cells.size(), pairs());
        found[slice][side] = BestSplit(*nodes[side], total.data(), columns, candidates[side]);
        if (columns.begin == 0) nodes[side]->total = std::move(total);
      }
    };
    if (!candidates[0].empty() || !candidates[1].empty()) Build(smaller, larger, search);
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
        const auto weight = static_cast<float>(Second(unusual));
        if (weight <= 0 || !cuts.scorer().Suffices(weight, weight)) continue;
      }
      const Feature& feature = plan_.features[features_[column]];
      const auto sign = static_cast<float>(feature.sign);
      const auto draw = ExtraDraw(node, column);
      if (feature.categorical) {
        if (!subsets) subsets.emplace(plan_.formula, node.limits, total, node.rows.size(), inputs_.categories);
        best.Improve(subsets->Best(column, Cells(node, column), feature.bins, draw));
      } else if (draw) {
        cuts.AddOne(column, Cells(node, column), feature.bins, sign, RandomCut(*draw, feature.bins));
      } else {
        cuts.Add(column, Cells(node, column), feature.bins, sign);
      }
    }
    best.Improve(cuts.Best());
    return best;
  }

  // As `level_splits` of hessboost_jax/_grower/level_split.py. `first` is the level's leftmost node.
  Split BestOfLevel(const Level& level, const Node& first) {
    const std::vector<uint8_t> candidates = Candidates(&first);
    const Node& root = nodes_[0];
    const auto subsets = [&] {
      return SubsetSearch(plan_.formula, root.limits, root.total.data(), root.rows.size(), inputs_.categories);
    };
    std::vector<uint32_t> draws(shape_.columns());
    for (Index column = 0; column < shape_.columns(); ++column) draws[column] = FeatureDraw(first, column);
    const auto noise = [&](Index column, Range bins, float* extras) {
      Noise(inputs_.noise, first.depth, draws[column], bins, extras);
    };
    std::vector<Split> found(shape_.columns());
    const Index slices =
        team_.Parts(4 * pairs() * shape_.cells() * static_cast<Index>(level.nodes.size()), kHistogramGrain);
    team_.Run(slices, [&](Index slice) {
      const Range own = shape_.Slice(slice, slices);
      LevelCuts cuts(level);
      for (auto column = static_cast<int32_t>(own.begin); column < own.end; ++column) {
        const Feature& feature = plan_.features[features_[column]];
        if (candidates[column] == 0 || feature.bins < 2) continue;
        if (feature.categorical) {
          found[column] = subsets().Best(column, level, shape_[column].cells, ExtraDraw(first, column));
          continue;
        }
        const Index only = RandomCut(draws[column], feature.bins);
        const Range tried = plan_.extra_trees ? Range{only, only + 1} : Range{1, feature.bins};
        cuts.Add(column, shape_[column].cells, tried, static_cast<float>(feature.sign));
      }
      cuts.ForEachBest(noise, [&](const Split& split) { found[split.feature] = split; });
    });
    Split best;
    float top = 0;
    for (const Split& split : found) {
      if (split.gain <= inputs_.min_level_gain) continue;
      float extra = 0;
      noise(split.feature, {0, 1}, &extra);
      if (split.gain + extra <= top) continue;
      top = split.gain + extra;
      best = split;
    }
    if (best.gain > 0 && plan_.features[features_[best.feature]].categorical) {
      SubsetSearch again = subsets();
      again.Best(best.feature, level, shape_[best.feature].cells, ExtraDraw(first, best.feature));
      KeepSet(again);
    }
    return best;
  }

  void KeepSet(const SubsetSearch& subsets) {
    set_.assign(plan_.category_words, 0);
    subsets.ForEachLeft([&](Index bin) { set_[bin >> 5] |= static_cast<int32_t>(1U << (bin & 31)); });
  }

  // Records the node's best split under this number, and returns what it does with rows.
  Rule WriteSplit(const Node& node, int32_t number) {
    const auto [gain, column, cut] = node.best;
    tree_.splits[number] = {features_[column], cut, 0, 0, gain};
    if (node.link != nullptr) *node.link = number;
    if (!plan_.features[features_[column]].categorical) return {cut >> 1, (cut & 1) != 0};
    std::copy(set_.begin(), set_.end(), tree_.categories + number * plan_.category_words);
    return {0, false, set_.data(), plan_.category_words};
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

  std::array<Node*, 2> Divide(Node& parent) {
    const int32_t number = splits_++;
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
      if (inputs_.limits.smoothing != 0) {
        child.limits.parent_value = Flush(Parent(plan_.formula, {parent.total.data(), 1}, 0, parent.limits, 0).value());
      }
      child.uses_cat_l2 = feature.categorical ? split.cut >> 1 : 0;
      for (const Index set : parent.sets) {
        if (Holds(set, split.feature)) child.sets.push_back(set);
      }
    }
    if (feature.sign != 0 && !feature.categorical && !plan_.symmetric) {
      const Sums cells = Cells(parent, parent.best.feature);
      const float between = Middle(plan_.formula, parent.limits, cells, parent.total.data(), split.cut);
      children[feature.sign > 0 ? 0 : 1]->limits.high = between;
      children[feature.sign > 0 ? 1 : 0]->limits.low = between;
    }
    parent.is_leaf = false;
    return children;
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
  int32_t splits_ = 0;
  // The bins that the categorical split in hand sends left.
  std::vector<int32_t> set_;
  // Gains and negated numbers, so that of equal gains the earliest node comes first.
  std::priority_queue<std::pair<float, int32_t>> frontier_;
};

}  // namespace hessboost
