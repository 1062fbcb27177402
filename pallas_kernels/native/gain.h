// The gain of candidate splits. It follows hessboost_jax/_grower/gain.py operation by operation, which explains it.
#pragma once

#include <array>
#include <type_traits>
#include <vector>

#include "scratch.h"

namespace hessboost {

constexpr float kNoGain = -1;

// `SplitConstraints`.
struct Limits {
  float reg_lambda, reg_alpha, min_weight, min_gain, min_share, low, high;
  float smoothing = 0, parent_value = 0, parent_share = 0;
};

// One cell of each of a histogram's pairs. Pair `limb * outputs + output` is `stride` cells after the one before.
struct Sums {
  const Cell* first;
  Index stride;

  Cell operator[](Index pair) const { return first[pair * stride]; }
  Sums At(Index cell) const { return {first + cell, stride}; }
};

// `SplitGain`.
struct Formula {
  Index outputs;
  // The bits of each limb below the top one, in exact precision.
  std::vector<int32_t> widths;
  bool monotone, counts;

  Index count_pair() const { return outputs * static_cast<Index>(widths.size() + 1); }
  Index pairs() const { return count_pair() + (counts ? outputs : 0); }

  // `Precision.decode` of `half(cell(pair))`.
  template <class Half, class Cells>
  float Decode(Half half, const Cells& cell, Index output) const {
    if (widths.empty()) return static_cast<float>(half(cell(output)));
    return DecodeLimbs(half, cell, output);
  }
  template <class Half, class Cells>
  float DecodeLimbs(Half half, const Cells& cell, Index output) const {
    uint32_t low = 0;
    int32_t carry = 0, done = 0;
    const auto limb = [&] { return static_cast<int32_t>(static_cast<uint32_t>(half(cell(output))) + carry); };
    for (const int32_t width : widths) {
      low |= (limb() & ((1U << width) - 1)) << done;
      carry = limb() >> width;
      done += width;
      output += outputs;
    }
    return static_cast<float>(limb()) + Mul(static_cast<float>(low), 0x1p-23F);
  }
  float Grad(Sums sums, Index output) const {
    return Decode(First, [&](Index pair) { return sums[pair]; }, output);
  }
  float Hess(Sums sums, Index output) const {
    return Decode(Second, [&](Index pair) { return sums[pair]; }, output);
  }

  // `portable.sum` over the outputs, of rows of `count` terms that lie `stride` apart. The first row gets the result.
  void SumOutputs(float* terms, Index stride, Index count) const {
    for (Index rows = outputs; rows > 1; rows = (rows + 1) / 2) {
      const Index half = rows / 2;
      for (Index row = 0; row < half; ++row) {
        float* own = terms + row * stride;
        for (Index i = 0; i < count; ++i) own[i] = Add(own[i], own[half * stride + i]);
      }
      if (rows % 2 != 0) std::copy_n(terms + 2 * half * stride, count, terms + half * stride);
    }
  }

  // `SplitGain.weight`, in the same way.
  void MeanOutputs(float* terms, Index stride, Index count) const {
    if (outputs == 1) return;
    SumOutputs(terms, stride, count);
    const auto share = static_cast<float>(1.0 / static_cast<double>(outputs));
    for (Index i = 0; i < count; ++i) terms[i] = Mul(terms[i], share);
  }

  float Weight(Sums sums) const { return outputs == 1 ? Hess(sums, 0) : MeanHess(sums); }
  float Size(Sums sums) const { return counts ? static_cast<float>(Second(sums[count_pair()])) : Weight(sums); }
  float MeanHess(Sums sums) const {
    std::vector<float> hess(outputs);
    for (Index output = 0; output < outputs; ++output) hess[output] = Hess(sums, output);
    MeanOutputs(hess.data(), 1, 1);
    return hess[0];
  }
};

// One output of a node: all of `_gain` that does not depend on the split.
class Parent {
 public:
  struct Result {
    float gain, value_left, value_right;
  };

  Parent(const Formula& formula, Sums total, Index output, const Limits& limits, float extra_lambda)
      : alpha_(limits.reg_alpha), low_(limits.low), high_(limits.high) {
    const float grad = formula.Grad(total, output), hess = formula.Hess(total, output);
    l1_ = Clip(grad, -alpha_, alpha_);
    penalty_ = Flush(limits.reg_lambda + extra_lambda);
    per_size_ = Div(1, hess + Mul(penalty_, 2));
    const float whole = Flush(grad - l1_), step = -Div(whole, hess + limits.reg_lambda);
    twice_whole_ = Mul(whole, 2);
    charged_ = Mul(Mul(penalty_ + extra_lambda, step), whole);
    value_ = Clip(Towards(step, limits.parent_value, limits.parent_share), low_, high_);
    const float size = limits.smoothing == 0 ? 0 : formula.Size(total);
    prior_ = Mul(limits.smoothing, size);
    loss_ = Loss(step, is_smoothed() ? Held<true>(step, size) : Held<false>(step, size), hess + limits.reg_lambda);
  }

  // Whether there is an L1 penalty or a bound. Without them, and without smoothing, most terms are zero.
  bool is_general() const { return alpha_ != 0 || low_ != -kInfinity || high_ != kInfinity; }
  bool is_smoothed() const { return prior_ != 0; }
  // `SplitGain.smoothed_value`.
  float value() const { return value_; }

  template <bool kGeneral, bool kSmoothed = false>
  HESSBOOST_INLINE Result Split(float grad_left, float hess_left, float grad_right, float hess_right,
                                float size_left = 0, float size_right = 0) const {
    const float l1_left = kGeneral ? Clip(grad_left, -alpha_, alpha_) : 0;
    const float l1_right = kGeneral ? Clip(grad_right, -alpha_, alpha_) : 0;
    const float excess = kGeneral ? l1_ - (l1_left + l1_right) : 0;
    const float share_left = Mul(hess_left + penalty_, per_size_), share_right = Mul(hess_right + penalty_, per_size_);
    const float per_shares = Flush(1 / Mul(share_left, share_right));
    const float pull_left = Mul(grad_left - l1_left, share_right), pull_right = Mul(grad_right - l1_right, share_left);
    const float gap = pull_left - pull_right, rest = Mul(excess, twice_whole_ + excess) + charged_;
    const float gain = Mul(Mul(gap, per_size_), Mul(gap, per_shares)) + Mul(rest, per_size_);
    if constexpr (!kGeneral) {
      // No bound costs anything, but a value that is not finite still makes the gain NaN.
      const float overflow = std::max(std::fabs(pull_left), std::fabs(pull_right)) * (per_shares * per_size_) * 0;
      return {gain + (loss_ + overflow), 0, 0};
    }
    const float to_value = -Mul(per_shares, per_size_);
    const float left = Mul(pull_left, to_value), right = Mul(pull_right, to_value);
    const float held_left = Held<kSmoothed>(left, size_left), held_right = Held<kSmoothed>(right, size_right);
    const float loss = Loss(left, held_left, hess_left + penalty_) + Loss(right, held_right, hess_right + penalty_);
    return {((held_left == held_right) & (loss > 0)) ? 0 : gain + (loss_ - loss), held_left, held_right};
  }

 private:
  static float Towards(float value, float target, float share) { return value + Mul(share, target - value); }
  static float Loss(float value, float held, float curvature) {
    return Mul(Mul(held - value, curvature), held - value);
  }
  template <bool kSmoothed>
  float Held(float value, float size) const {
    return Clip(kSmoothed ? Towards(value, value_, Div(prior_, size + prior_)) : value, low_, high_);
  }

  float alpha_, low_, high_, l1_, penalty_, per_size_, twice_whole_, charged_, value_, prior_, loss_;
};

// Scores a batch of one node's candidates, each given by the sums of its left side.
class Scorer {
 public:
  static constexpr Index kMost = 1024;

  Scorer(const Formula& formula, const Limits& limits, const Cell* total, float extra_lambda = 0)
      : formula_(formula),
        limits_(limits),
        total_(total),
        extra_lambda_(extra_lambda),
        least_size_(Mul(formula.Size({total, 1}), limits.min_share)),
        left_(formula.pairs(), kMost),
        terms_(3 * formula.outputs + 2, kMost) {}

  // Where the caller writes the candidates: [pairs, kMost].
  Cell* left() const { return left_.data(); }
  // Whether a side of a split is large enough.
  bool Suffices(float weight, float size) const { return (weight >= limits_.min_weight) & (size >= least_size_); }
  // Of the last batch.
  float* gains() const { return terms_.data(); }
  float gain(Index candidate) const { return gains()[candidate]; }
  bool left_is_heavier(Index candidate) const { return weights(0)[candidate] >= weights(1)[candidate]; }

  // Returns the first of the best of `count` candidates, of which there must be one.
  Index Score(Index count, float sign) {
    const int32_t top = ScoreAll(count, sign);
    Index best = 0;
    while (top > 0 && BitCast<int32_t>(gain(best)) != top) ++best;
    return best;
  }

  // Returns the result of `Allow`.
  int32_t ScoreAll(Index count, float sign) {
    // Whole vectors, filled up with candidates that have nothing on the left.
    const Index padded = CeilDiv(count, 16) * 16;
    for (Index pair = 0; pair < formula_.pairs(); ++pair) std::fill_n(&left_[pair * kMost + count], padded - count, 0);
    int32_t top = 0;
    Vectorised([&](auto /*vector*/) {
      if (formula_.counts) ReadCounts(padded);
      for (Index output = 0; output < formula_.outputs; ++output) ScoreOutput(output, padded, sign);
      top = Allow(padded);
    });
    return top;
  }

 private:
  float* weights(Index side) const { return &terms_[(1 + side) * formula_.outputs * kMost]; }
  float* counts(Index side) const { return &terms_[(3 * formula_.outputs + side) * kMost]; }

  HESSBOOST_INLINE void ReadCounts(Index count) {
    const Cell *left = &left_[formula_.count_pair() * kMost], total = total_[formula_.count_pair()];
    float* __restrict on_left = counts(0), * __restrict on_right = counts(1);
    for (Index i = 0; i < count; ++i) {
      on_left[i] = static_cast<float>(Second(left[i]));
      on_right[i] = static_cast<float>(Second(total - left[i]));
    }
  }

  struct Candidates {
    const float *grad_left, *hess_left, *grad_right, *hess_right, *size_left, *size_right;
    Index count;
  };

  // The arguments are copies, so that the compiler sees that no gain overwrites them, and uses vectors.
  template <bool kGeneral, bool kSmoothed>
  HESSBOOST_INLINE void ScoreSplits(const Parent parent, const Candidates all, float sign,
                                    float* __restrict gain) const {
    const bool is_free = !kGeneral || !formula_.monotone;
    for (Index i = 0; i < all.count; ++i) {
      const auto split = parent.Split<kGeneral, kSmoothed>(all.grad_left[i], all.hess_left[i], all.grad_right[i],
                                                           all.hess_right[i], all.size_left[i], all.size_right[i]);
      gain[i] = (is_free | (Mul(sign, split.value_right - split.value_left) >= 0)) ? split.gain : kNoGain;
    }
  }

  HESSBOOST_INLINE void ScoreOutput(Index output, Index count, float sign) {
    std::array<float, kMost> grad_left, grad_right;
    float* gain = gains() + output * kMost;
    float* __restrict hess_left = weights(0) + output * kMost;
    float* __restrict hess_right = weights(1) + output * kMost;
    const auto decode = [&](const auto& value) {
      for (Index i = 0; i < count; ++i) {
        const auto left = [&](Index pair) { return left_[pair * kMost + i]; };
        const auto right = [&](Index pair) { return total_[pair] - left(pair); };
        grad_left[i] = value(First, left);
        hess_left[i] = value(Second, left);
        grad_right[i] = value(First, right);
        hess_right[i] = value(Second, right);
      }
    };
    if (formula_.widths.empty()) {
      decode([&](auto& half, const auto& cell) { return static_cast<float>(half(cell(output))); });
    } else {
      decode([&](auto& half, const auto& cell) { return formula_.DecodeLimbs(half, cell, output); });
    }

    const Parent parent(formula_, {total_, 1}, output, limits_, extra_lambda_);
    const float *left = formula_.counts ? counts(0) : hess_left, *right = formula_.counts ? counts(1) : hess_right;
    const Candidates all{grad_left.data(), hess_left, grad_right.data(), hess_right, left, right, count};
    if (parent.is_smoothed()) {
      ScoreSplits<true, true>(parent, all, sign, gain);
    } else if (parent.is_general() || sign != 0) {
      ScoreSplits<true, false>(parent, all, sign, gain);
    } else {
      ScoreSplits<false, false>(parent, all, sign, gain);
    }
    if (formula_.outputs == 1) return;
    for (Index i = 0; i < count; ++i) gain[i] = std::fabs(gain[i]) < kInfinity ? gain[i] : 0;
  }

  // Returns the bits of the highest gain, which order as positive floats do; or 0.
  HESSBOOST_INLINE int32_t Allow(Index count) {
    formula_.SumOutputs(gains(), kMost, count);
    formula_.MeanOutputs(weights(0), kMost, count);
    formula_.MeanOutputs(weights(1), kMost, count);
    float* __restrict gain = gains();
    const float *left = weights(0), *right = weights(1);
    const float least_size = least_size_, least_gain = limits_.min_gain;
    const float least_weight = formula_.counts ? limits_.min_weight : std::max(limits_.min_weight, least_size);
    if (formula_.counts) {
      const float *on_left = counts(0), *on_right = counts(1);
      for (Index i = 0; i < count; ++i)
        gain[i] = std::min(on_left[i], on_right[i]) >= least_size ? gain[i] : -kInfinity;
    }
    int32_t top = 0;
    for (Index i = 0; i < count; ++i) {
      const float lighter = std::min(left[i], right[i]);
      gain[i] = ((lighter > 0) & (lighter >= least_weight) & (gain[i] > least_gain)) ? gain[i] : kNoGain;
    }
    for (Index i = 0; i < count; ++i) top = std::max(top, BitCast<int32_t>(gain[i]));
    return top;
  }

  const Formula& formula_;
  Limits limits_;
  const Cell* total_;
  float extra_lambda_, least_size_;
  Scratch<Cell> left_;
  // The gains and each side's Hessians, [3, outputs, kMost]; then each side's rows.
  Scratch<float> terms_;
};

}  // namespace hessboost
