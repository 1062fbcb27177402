// The best split of a categorical feature, as pallas_kernels/feature_search finds it by the formulas of
// hessboost_jax/_grower/categories.py.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "level_search.h"
#include "random_cuts.h"

namespace hessboost {

// `CategoryParams`, and `Config.max_cat_threshold`.
struct CategoryRules {
  float smoothing, extra_lambda, min_level_rows;
  int32_t min_group_rows, max_one_hot, longest;
};

// Searches the features of one node; or those of a level, whose candidates come from the sum of its nodes.
class SubsetSearch {
 public:
  SubsetSearch(const Formula& formula, const Limits& limits, const Cell* total, Index rows, const CategoryRules& rules)
      : formula_(formula),
        rules_(rules),
        rows_(rows),
        rows_per_size_(Div(static_cast<float>(rows), formula.Size({total, 1}))),
        single_(formula, limits, total),
        sorted_(formula, limits, total, rules.extra_lambda) {}

  // `draw` is given for an extra tree.
  Split Best(int32_t feature, Sums cells, Index bins, std::optional<uint32_t> draw) {
    ListCandidates(cells, bins, draw);
    gains_.assign(candidates_.size(), 0);
    GainAdder adder(is_sorted_ ? sorted_ : single_, gains_.data());
    SumCandidates(cells, adder);
    adder.Finish();
    return Choose(feature);
  }

  Split Best(int32_t feature, const Level& level, Range cells, std::optional<uint32_t> draw) {
    ListCandidates(level.whole.At(cells.begin), cells.size(), draw);
    const auto list = [&](Sums histogram, GainAdder& adder) { SumCandidates(histogram.At(cells.begin), adder); };
    gains_ = level.Gains(static_cast<Index>(candidates_.size()), is_sorted_ ? rules_.extra_lambda : 0, list);
    return Choose(feature);
  }

  // Calls `visit(bin)` for each bin that the last result sends left.
  template <class Visit>
  void ForEachLeft(const Visit& visit) const {
    for (Index place = best_.begin; place < best_.end; ++place) visit(Bin(place));
  }

 private:
  static constexpr Index kMostRanked = 256;

  Index Bin(Index place) const { return order_[place].second; }
  static int32_t EstimatedRows(float size, float rows_per_size) { return Truncate(Mul(size, rows_per_size) + 0.5F); }

  static float Ratio(float grad, float hess, float smoothing) {
    const float ratio = Div(grad, hess + smoothing);
    return hess > 0 ? ratio : 0;
  }

  // The output with the most extreme level.
  Index LeadingOutput(Sums cells, Index bins) const {
    Index leader = 0;
    float top = 0;
    for (Index output = 0; formula_.outputs > 1 && output < formula_.outputs; ++output) {
      for (Index bin = 0; bin < bins; ++bin) {
        const float grad = formula_.Grad(cells.At(bin), output);
        const float size = Mul(Ratio(grad, formula_.Hess(cells.At(bin), output), rules_.smoothing), grad);
        if (size > top) leader = output;
        top = std::max(top, size);
      }
    }
    return leader;
  }

  // Each level's ratio, as bits that order as it does; or `kMissingKey`, if it has too few rows.
  void FindKeys(Sums cells, Index bins) {
    keys_.resize(bins);
    const auto key = [rules = rules_, rows_per_size = rows_per_size_](float grad, float hess, float weight,
                                                                      float size) {
      const auto bits = BitCast<int32_t>(Ratio(grad, hess, rules.smoothing));
      const auto rows = static_cast<float>(EstimatedRows(size, rows_per_size));
      return ((weight > 0) & (rows >= rules.min_level_rows)) ? (bits < 0 ? bits ^ kBeyondKey : bits) : kMissingKey;
    };
    if (formula_.pairs() == 1) {
      return Vectorised([key, bins, from = cells.first, keys = keys_.data()](auto /*vector*/) {
        for (Index bin = 0; bin < bins; ++bin) {
          const auto hess = static_cast<float>(Second(from[bin]));
          keys[bin] = key(static_cast<float>(First(from[bin])), hess, hess, hess);
        }
      });
    }
    const Index output = LeadingOutput(cells, bins);
    for (Index bin = 0; bin < bins; ++bin) {
      const Sums cell = cells.At(bin);
      keys_[bin] =
          key(formula_.Grad(cell, output), formula_.Hess(cell, output), formula_.Weight(cell), formula_.Size(cell));
    }
  }

  // Orders the levels that have enough rows by their ratios, and then by their bins.
  void SortLevels(Sums cells, Index bins) {
    FindKeys(cells, bins);
    order_.resize(bins);
    Index count = 0;
    for (Index bin = 0; bin < bins; ++bin) {
      order_[count] = {keys_[bin], static_cast<int32_t>(bin)};
      count += static_cast<Index>(keys_[bin] != kMissingKey);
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

  void ListCandidates(Sums cells, Index bins, std::optional<uint32_t> draw) {
    candidates_.clear();
    is_sorted_ = bins - 1 > rules_.max_one_hot;
    if (!is_sorted_) return ListEach(cells, bins, draw);
    SortLevels(cells, bins);
    for (const bool reversed : {false, true}) ListPrefixes(cells, reversed, draw);
  }

  void ListEach(Sums cells, Index bins, std::optional<uint32_t> draw) {
    order_.resize(bins);
    for (Index bin = 0; bin < bins; ++bin) {
      order_[bin].second = static_cast<int32_t>(bin);
      if (formula_.Weight(cells.At(bin)) > 0) candidates_.push_back({bin, bin + 1});
    }
    if (draw && !candidates_.empty()) candidates_ = {candidates_[OneOf(*draw, static_cast<Index>(candidates_.size()))]};
  }

  void ListPrefixes(Sums cells, bool reversed, std::optional<uint32_t> draw) {
    const auto used = static_cast<Index>(order_.size()), reach = std::min<Index>(rules_.longest, (used + 1) / 2);
    left_.assign(formula_.pairs(), 0);
    for (Index taken = 1, last_rows = 0; taken <= reach; ++taken) {
      AddToLeft(cells, reversed ? used - taken : taken - 1);
      const float size = formula_.Size({left_.data(), 1});
      const bool ready =
          draw ? taken - 1 == OneOf(*draw, reach) : sorted_.Suffices(formula_.Weight({left_.data(), 1}), size);
      const Index rows = EstimatedRows(size, rows_per_size_);
      if (!ready || rows - last_rows < rules_.min_group_rows) continue;
      last_rows = rows;
      if (rows_ - rows < rules_.min_group_rows) break;
      candidates_.push_back(reversed ? Range{used - taken, used} : Range{0, taken});
    }
  }

  void AddToLeft(Sums cells, Index place) {
    for (Index pair = 0; pair < formula_.pairs(); ++pair) left_[pair] += cells.At(Bin(place))[pair];
  }

  // A prefix goes on from the sums of the one before.
  void SumCandidates(Sums cells, GainAdder& adder) {
    Range summed{-1, -1};
    for (const Range places : candidates_) {
      if (summed.begin < places.begin || summed.end > places.end) {
        left_.assign(formula_.pairs(), 0);
        summed = {places.begin, places.begin};
      }
      while (summed.begin > places.begin) AddToLeft(cells, --summed.begin);
      while (summed.end < places.end) AddToLeft(cells, summed.end++);
      Cell* left = adder.Next(1, 0);
      for (Index pair = 0; pair < formula_.pairs(); ++pair) left[pair * Scorer::kMost] = left_[pair];
    }
  }

  Split Choose(int32_t feature) {
    const auto top = std::max_element(gains_.begin(), gains_.end());
    const bool found = top != gains_.end() && *top > 0;
    best_ = found ? candidates_[top - gains_.begin()] : Range{};
    bool missing_left = false;
    ForEachLeft([&](Index bin) { missing_left |= bin == 0; });
    return {found ? *top : kNoGain, feature, (is_sorted_ ? 2 : 0) + (missing_left ? 1 : 0)};
  }

  const Formula& formula_;
  CategoryRules rules_;
  Index rows_;
  float rows_per_size_;
  Scorer single_, sorted_;
  bool is_sorted_ = false;
  std::vector<int32_t> keys_;
  // Each listed level's key and bin.
  std::vector<std::pair<int32_t, int32_t>> order_;
  std::vector<Cell> left_;
  // The bins that a candidate sends left are a range of `order_`.
  std::vector<Range> candidates_;
  std::vector<float> gains_;
  Range best_;
};

}  // namespace hessboost
