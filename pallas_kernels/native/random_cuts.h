// Chance in the choice of a cut, as hessboost_jax/_grower/random_cuts.py draws it.
#pragma once

#include "numbers.h"

namespace hessboost {

inline Index OneOf(uint32_t draw, Index count) { return draw % std::max<Index>(count, 1); }

// `bins` includes the one for missing values.
inline Index RandomCut(uint32_t draw, Index bins) { return 1 + OneOf(draw, bins - 2); }

inline float Noise(float step, int32_t depth, uint32_t draw, Index bin) {
  const uint32_t bits = Draw(draw, static_cast<uint32_t>(bin));
  const uint32_t steps = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24);
  return Mul(Mul(step, static_cast<float>(depth + 2)), static_cast<float>(steps));
}

}  // namespace hessboost
