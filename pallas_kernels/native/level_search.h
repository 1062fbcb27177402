// Gains summed over the nodes of a symmetric tree's level, as pallas_kernels/level_search finds them.
#pragma once

#include <utility>
#include <vector>

#include "split_search.h"
#include "team.h"

namespace hessboost {

// Takes one node's candidates in turn, and adds their gains to a list. One that is not allowed adds nothing.
class GainAdder {
 public:
  GainAdder(Scorer& scorer, float* gains) : scorer_(scorer), gains_(gains) {}

  // Where to write the left sums of the next `count` candidates, with pairs `Scorer::kMost` apart.
  Cell* Next(Index count, float sign) {
    if (sign != sign_ || waiting_ + count > Scorer::kMost) Finish();
    sign_ = sign;
    return scorer_.left() + std::exchange(waiting_, waiting_ + count);
  }

  void Finish() {
    const Index count = std::exchange(waiting_, 0);
    if (count == 0) return;
    scorer_.ScoreAll(count, sign_);
    Vectorised([count, own = scorer_.gains(), sums = gains_](auto /*vector*/) {
      for (Index i = 0; i < count; ++i) sums[i] += own[i] == kNoGain ? 0 : own[i];
    });
    gains_ += count;
  }

 private:
  Scorer& scorer_;
  float* gains_;
  Index waiting_ = 0;
  float sign_ = 0;
};

// The nodes of a level, in sibling pairs.
struct Level {
  struct Node {
    Limits limits;
    const Cell* total;
    Sums histogram;
  };

  const Formula& formula;
  std::vector<Node> nodes;
  // The sum of their histograms.
  Sums whole;

  // `sum_level` for `count` candidates, which `list(histogram, adder)` gives for each node.
  template <class List>
  std::vector<float> Gains(Index count, float extra_lambda, const List& list) const {
    std::vector<float> total(count), pair(count);
    for (size_t k = 0; k < nodes.size(); ++k) {
      if (formula.Weight({nodes[k].total, 1}) > 0) {
        Scorer scorer(formula, nodes[k].limits, nodes[k].total, extra_lambda);
        GainAdder adder(scorer, pair.data());
        list(nodes[k].histogram, adder);
        adder.Finish();
      }
      if (k % 2 == 0 && k + 1 < nodes.size()) continue;
      Vectorised([count, sums = total.data(), own = pair.data()](auto /*vector*/) {
        for (Index i = 0; i < count; ++i) sums[i] += std::exchange(own[i], 0);
      });
    }
    return total;
  }
};

// The best cuts of some numeric columns in a level.
class LevelCuts {
 public:
  explicit LevelCuts(const Level& level) : level_(level), pairs_(level.formula.pairs()) {}

  // `tried` has the last left bins to try, and must not be empty.
  void Add(int32_t column, Range cells, Range tried, float sign) {
    const Index sides = AnyNonzero(level_.whole.At(cells.begin), pairs_) ? 2 : 1;
    columns_.push_back({column, cells, tried, sides, sign});
    count_ += sides * tried.size();
  }

  // Calls `visit(split)` with each column's best by its gain plus its bonus, if it has one.
  // `bonus(column, bins, extras)` writes those of some bins.
  template <class Bonus, class Visit>
  void ForEachBest(const Bonus& bonus, const Visit& visit) const {
    const std::vector<float> gains = level_.Gains(count_, 0, [&](Sums histogram, GainAdder& adder) {
      std::vector<Cell> running(pairs_);
      for (const Column& column : columns_) {
        for (Index side = 0; side < column.sides; ++side) List(column, side, histogram, running.data(), adder);
      }
    });
    const float* own = gains.data();
    std::vector<float> extras;
    for (const Column& column : columns_) {
      extras.resize(column.tried.size());
      bonus(column.number, column.tried, extras.data());
      Split best{kNoGain, column.number};
      float top = 0;
      for (Index place = 0; place < column.tried.size(); ++place) {
        const Index bin = column.tried.begin + place;
        const float extra = extras[place];
        for (Index side = 0; extra >= 0 && side < column.sides; ++side) {
          const float gain = own[side * column.tried.size() + place];
          if (gain + extra <= top || gain <= 0) continue;
          top = gain + extra;
          best = {gain, column.number, static_cast<int32_t>(2 * bin + side)};
        }
      }
      own += column.sides * column.tried.size();
      if (top == 0) continue;
      if (column.sides == 1 && LeftIsHeavier(column, best.cut)) ++best.cut;
      visit(best);
    }
  }

 private:
  struct Column {
    int32_t number;
    Range cells, tried;
    Index sides;
    float sign;
  };

  void List(const Column& column, Index side, Sums histogram, Cell* running, GainAdder& adder) const {
    const Sums cells = histogram.At(column.cells.begin);
    for (Index pair = 0; pair < pairs_; ++pair) {
      Cell sum = 0;
      for (Index bin = 0; bin < column.tried.begin; ++bin) sum += cells.At(bin)[pair];
      if (side == 0) sum -= cells[pair];
      running[pair] = sum;
    }
    for (Index first = column.tried.begin; first < column.tried.end; first += kStep) {
      const Index count = std::min(kStep, column.tried.end - first);
      Cell* left = adder.Next(count, column.sign);
      for (Index pair = 0; pair < pairs_; ++pair, left += Scorer::kMost) {
        const Cell* own = cells.first + pair * cells.stride + first;
        Cell sum = running[pair];
#pragma GCC unroll 4
        for (Index i = 0; i < count; ++i) left[i] = sum += own[i];
        running[pair] = sum;
      }
    }
  }

  bool LeftIsHeavier(const Column& column, int32_t cut) const {
    const Sums cells = level_.whole.At(column.cells.begin);
    const auto sides = SidesOf(cells, Total(cells, column.cells.size(), pairs_).data(), pairs_, cut);
    return level_.formula.Weight({sides[0].data(), 1}) >= level_.formula.Weight({sides[1].data(), 1});
  }

  static constexpr Index kStep = Scorer::kMost / 4;

  const Level& level_;
  Index pairs_, count_ = 0;
  std::vector<Column> columns_;
};

}  // namespace hessboost
