// The best split of a categorical feature, as hessboost_jax/_grower/categories.py finds it.
#pragma once

#include <tuple>
#include <vector>

#include "split_search.h"
#include "team.h"

namespace hessboost {

// `CategoryParams`, and `Config.max_cat_threshold`.
struct CategoryRules {
  float smoothing, extra_lambda, min_level_rows;
  int32_t min_group_rows, max_one_hot, longest;
};

// Searches the features of one node.
class SubsetSearch {
 public:
  SubsetSearch(const Formula& formula, const Limits& limits, const Cell* total, Index rows, const CategoryRules& rules)
      : formula_(formula),
        rules_(rules),
        rows_(rows),
        rows_per_weight_(Div(static_cast<float>(rows), formula.Weight({total, 1}))),
        single_(formula, limits, total),
        sorted_(formula, limits, total, rules.extra_lambda) {}

  Split Best(int32_t feature, Sums cells, Index bins) {
    best_ = {};
    const bool is_sorted = bins - 1 > rules_.max_one_hot;
    if (is_sorted) {
      SortLevels(cells, bins);
      TryPrefixes(cells, false);
      TryPrefixes(cells, true);
    } else {
      TryEach(cells, bins);
    }
    bool missing_left = false;
    ForEachLeft([&](Index bin) { missing_left |= bin == 0; });
    return {best_.gain, feature, (is_sorted ? 2 : 0) + (missing_left ? 1 : 0)};
  }

  // Calls `visit(bin)` for each bin that the last result sends left.
  template <class Visit>
  void ForEachLeft(const Visit& visit) const {
    for (Index place = best_.left.begin; place < best_.left.end; ++place) visit(Bin(place));
  }

 private:
  static constexpr Index kMostRanked = 256;

  // The bins that go left are a range of `order_`.
  struct Choice {
    float gain = kNoGain;
    Range left;
  };

  Index Bin(Index place) const { return order_[place].second; }
  Index EstimatedRows(float weight) const { return Truncate(Mul(weight, rows_per_weight_) + 0.5F); }

  float Ratio(Sums cell, Index output) const {
    const float hess = formula_.Hess(cell, output);
    const float ratio = Div(formula_.Grad(cell, output), hess + rules_.smoothing);
    return hess > 0 ? ratio : 0;
  }

  // The output with the most extreme level.
  Index LeadingOutput(Sums cells, Index bins) const {
    Index leader = 0;
    float top = 0;
    for (Index output = 0; formula_.outputs > 1 && output < formula_.outputs; ++output) {
      for (Index bin = 0; bin < bins; ++bin) {
        const float size = Mul(Ratio(cells.At(bin), output), formula_.Grad(cells.At(bin), output));
        if (size > top) leader = output;
        top = std::max(top, size);
      }
    }
    return leader;
  }

  // Orders the levels that have enough rows by their ratios, and then by their bins.
  void SortLevels(Sums cells, Index bins) {
    const Index output = LeadingOutput(cells, bins);
    order_.resize(bins);
    Index count = 0;
    for (Index bin = 0; bin < bins; ++bin) {
      const float weight = formula_.Weight(cells.At(bin));
      const auto bits = BitCast<int32_t>(Ratio(cells.At(bin), output));
      order_[count] = {bits < 0 ? bits ^ kBeyondKey : bits, static_cast<int32_t>(bin)};
      count += static_cast<Index>((weight > 0) & (static_cast<float>(EstimatedRows(weight)) >= rules_.min_level_rows));
    }
    order_.resize(count);
    if (count <= kMostRanked) return SortByRanks();
    // Only the two ends need be right, as no prefix goes further.
    const auto begin = order_.begin(), end = order_.end();
    const Index reach = std::min<Index>(rules_.longest, count / 2);
    std::nth_element(begin, begin + reach, end);
    std::nth_element(begin + reach, end - reach, end);
    std::sort(begin, begin + reach);
    std::sort(end - reach, end);
  }

  // Comparing all pairs with vectors is quicker than the mispredicted branches of a sort.
  void SortByRanks() {
    const auto count = static_cast<Index>(order_.size());
    std::array<int32_t, kMostRanked> keys{}, bins, ranks;
    for (Index i = 0; i < count; ++i) std::tie(keys[i], bins[i]) = order_[i];
    Vectorised([&keys, &ranks, count](auto vector) {
      for (Index first = 0; first < count; first += vector.kSize) {
        typename decltype(vector)::Ints own, lower{};
        std::memcpy(&own, &keys[first], sizeof own);
#pragma GCC unroll 4
        for (Index other = 0; other < count; ++other) lower -= keys[other] < own;
        std::memcpy(&ranks[first], &lower, sizeof lower);
      }
    });
    std::array<uint16_t, kMostRanked> ties{};
    for (Index i = 0; i < count; ++i) order_[ranks[i] + ties[ranks[i]]++].second = bins[i];
  }

  void TryEach(Sums cells, Index bins) {
    order_.resize(bins);
    for (Index bin = 0; bin < bins; ++bin) {
      order_[bin].second = static_cast<int32_t>(bin);
      Try(single_, cells.At(bin), {bin, bin + 1});
    }
    Score(single_);
  }

  void TryPrefixes(Sums cells, bool reversed) {
    const auto used = static_cast<Index>(order_.size());
    left_.assign(formula_.pairs(), 0);
    for (Index taken = 1, last_rows = 0; taken <= std::min<Index>(rules_.longest, (used + 1) / 2); ++taken) {
      const Sums level = cells.At(Bin(reversed ? used - taken : taken - 1));
      for (Index pair = 0; pair < formula_.pairs(); ++pair) left_[pair] += level[pair];
      const float weight = formula_.Weight({left_.data(), 1});
      const Index rows = EstimatedRows(weight);
      if (weight < sorted_.least_weight() || rows - last_rows < rules_.min_group_rows) continue;
      last_rows = rows;
      if (rows_ - rows < rules_.min_group_rows) break;
      Try(sorted_, {left_.data(), 1}, reversed ? Range{used - taken, used} : Range{0, taken});
    }
    Score(sorted_);
  }

  void Try(Scorer& scorer, Sums left, Range places) {
    const auto count = static_cast<Index>(waiting_.size());
    for (Index pair = 0; pair < formula_.pairs(); ++pair) scorer.left()[pair * Scorer::kMost + count] = left[pair];
    waiting_.push_back(places);
    if (count + 1 == Scorer::kMost) Score(scorer);
  }

  void Score(Scorer& scorer) {
    if (waiting_.empty()) return;
    const Index best = scorer.Score(static_cast<Index>(waiting_.size()), 0);
    if (scorer.gain(best) > best_.gain) best_ = {scorer.gain(best), waiting_[best]};
    waiting_.clear();
  }

  const Formula& formula_;
  CategoryRules rules_;
  Index rows_;
  float rows_per_weight_;
  Scorer single_, sorted_;
  // Each level's ratio, as bits that order as it does, and its bin.
  std::vector<std::pair<int32_t, int32_t>> order_;
  std::vector<Cell> left_;
  std::vector<Range> waiting_;
  Choice best_;
};

}  // namespace hessboost
