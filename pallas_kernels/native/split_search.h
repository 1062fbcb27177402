// The best cut of numeric features, as `best_cuts` of pallas_kernels/split_search finds it.
#pragma once

#include <array>
#include <vector>

#include "gain.h"

namespace hessboost {

struct Split {
  float gain = kNoGain;
  int32_t feature = 0;
  // As from `make_cut`.
  int32_t cut = 0;

  // Of equal gains, the lowest feature wins.
  void Improve(const Split& other) {
    if (other.gain > gain || (other.gain == gain && other.feature < feature)) *this = other;
  }
};

// The sums of a feature's bins in each pair, which are those of its node.
inline std::vector<Cell> Total(Sums cells, Index bins, Index pairs) {
  std::vector<Cell> total(pairs);
  for (Index pair = 0; pair < pairs; ++pair) {
    for (Index bin = 0; bin < bins; ++bin) total[pair] += cells.At(bin)[pair];
  }
  return total;
}

inline bool AnyNonzero(Sums cell, Index pairs) {
  bool found = false;
  for (Index pair = 0; pair < pairs; ++pair) found |= cell[pair] != 0;
  return found;
}

// Collects one node's candidates, across features so that even those of two values fill the vectors. An empty bin is
// no candidate: it ties with the bin before, and the lowest cut wins.
class CutSearch {
 public:
  CutSearch(const Formula& formula, const Limits& limits, const Cell* total)
      : scorer_(formula, limits, total), pairs_(formula.pairs()), running_(pairs_) {}

  const Scorer& scorer() const { return scorer_; }

  // Features must come in rising order.
  void Add(int32_t feature, Sums cells, Index bins, float sign) {
    const bool has_missing = Begin(cells, sign);
    const uint64_t name = Name(feature, has_missing);
    for (Index first = 1; first < bins; first += kStep) {
      const Index end = std::min(bins, first + kStep);
      if (pairs_ > 1) {
        List(name, cells, first, end, has_missing);
      } else if (has_missing) {
        ListOnePair<true>(name, cells.first, first, end);
      } else {
        ListOnePair<false>(name, cells.first, first, end);
      }
      if (count_ >= kStep / 2) Score();
    }
  }

  // For an extra tree: only the cut after this bin, though the bin be empty.
  void AddOne(int32_t feature, Sums cells, Index bins, float sign, Index last) {
    if (last < 1 || last >= bins) return;
    const bool has_missing = Begin(cells, sign);
    for (Index pair = 0; pair < pairs_; ++pair) {
      for (Index bin = 1; bin < last; ++bin) running_[pair] += cells.At(bin)[pair];
    }
    List(Name(feature, has_missing), cells, last, last + 1, has_missing, true);
    if (count_ >= kStep / 2) Score();
  }

  Split Best() {
    Score();
    return best_;
  }

 private:
  static constexpr Index kStep = Scorer::kMost / 4;
  // A candidate's name has its feature in the high half, and in the low one its cut and this flag, which says that the
  // node has no missing values, so that later ones go to the heavier side.
  static constexpr uint64_t kEitherSide = 1U << 31;

  static uint64_t Name(int32_t feature, bool has_missing) {
    return static_cast<uint64_t>(feature) << 32 | (has_missing ? 0 : kEitherSide);
  }

  // Starts on a feature, and says whether it has missing values.
  bool Begin(Sums cells, float sign) {
    if (sign != sign_) Score();
    sign_ = sign;
    std::fill(running_.begin(), running_.end(), 0);
    return AnyNonzero(cells, pairs_);
  }

  template <bool kMissing>
  void ListOnePair(uint64_t name, const Cell* cells, Index first, Index end) {
    Cell* left = scorer_.left();
    Cell running = running_[0];
    const Cell missing = cells[0];
    Index count = count_;
    for (Index bin = first; bin < end; ++bin) {
      const Cell cell = cells[bin];
      running += cell;
      left[count] = running;
      names_[count] = name + 2 * bin;
      if constexpr (kMissing) {
        left[count + 1] = running + missing;
        names_[count + 1] = name + 2 * bin + 1;
        count += 2 * static_cast<Index>((cell != 0) & (running != 0));
      } else {
        count += static_cast<Index>(cell != 0);
      }
    }
    running_[0] = running;
    count_ = count;
  }

  void List(uint64_t name, Sums cells, Index first, Index end, bool has_missing, bool even_empty = false) {
    for (Index bin = first; bin < end; ++bin) {
      Cell in_bin = 0, so_far = 0;
      for (Index pair = 0; pair < pairs_; ++pair) {
        in_bin |= cells.At(bin)[pair];
        so_far |= running_[pair] += cells.At(bin)[pair];
        Cell* left = scorer_.left() + pair * Scorer::kMost + count_;
        left[0] = running_[pair];
        left[1] = running_[pair] + cells[pair];
      }
      names_[count_] = name + 2 * bin;
      names_[count_ + 1] = name + 2 * bin + 1;
      if ((in_bin != 0 || even_empty) && so_far != 0) count_ += has_missing ? 2 : 1;
    }
  }

  void Score() {
    if (count_ == 0) return;
    const Index best = scorer_.Score(std::exchange(count_, 0), sign_);
    if (scorer_.gain(best) <= best_.gain) return;
    const uint64_t name = names_[best];
    const bool heavier = (name & kEitherSide) != 0 && scorer_.left_is_heavier(best);
    best_ = {scorer_.gain(best), static_cast<int32_t>(name >> 32), static_cast<int32_t>(name % kEitherSide + heavier)};
  }

  Scorer scorer_;
  Index pairs_, count_ = 0;
  float sign_ = 0;
  std::vector<Cell> running_;
  std::array<uint64_t, Scorer::kMost> names_;
  Split best_;
};

// The sums on the left and on the right of a cut.
inline std::array<std::vector<Cell>, 2> SidesOf(Sums cells, const Cell* total, Index pairs, int32_t cut) {
  const Index first = 1 - (cut & 1);
  std::array sides{Total(cells.At(first), (cut >> 1) + 1 - first, pairs), std::vector<Cell>(pairs)};
  std::transform(total, total + pairs, sides[0].begin(), sides[1].begin(), std::minus<>());
  return sides;
}

// The mean of a cut's two leaf values, as `_middle` of hessboost_jax/_grower/best_split.py. There is one output.
inline float Middle(const Formula& formula, const Limits& limits, Sums cells, const Cell* total, int32_t cut) {
  const auto sides = SidesOf(cells, total, formula.pairs(), cut);
  const Sums left{sides[0].data(), 1}, right{sides[1].data(), 1};
  const Parent parent(formula, {total, 1}, 0, limits, 0);
  const auto split = parent.is_smoothed() ? &Parent::Split<true, true> : &Parent::Split<true, false>;
  const auto values = (parent.*split)(formula.Grad(left, 0), formula.Hess(left, 0), formula.Grad(right, 0),
                                      formula.Hess(right, 0), formula.Size(left), formula.Size(right));
  return Flush(Clip(Mul(values.value_left + values.value_right, 0.5F), limits.low, limits.high));
}

}  // namespace hessboost
