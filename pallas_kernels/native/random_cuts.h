// Chance in the choice of a cut, as hessboost_jax/_grower/random_cuts.py draws it.
#pragma once

#include "team.h"

namespace hessboost {

inline Index OneOf(uint32_t draw, Index count) { return draw % std::max<Index>(count, 1); }

// `bins` includes the one for missing values.
inline Index RandomCut(uint32_t draw, Index bins) { return 1 + OneOf(draw, bins - 2); }

inline void Noise(float step, int32_t depth, uint32_t draw, Range bins, float* extras) {
  Vectorised([=, unit = Mul(step, static_cast<float>(depth + 2))](auto /*vector*/) {
    for (int32_t i = 0, count = static_cast<int32_t>(bins.size()); i < count; ++i) {
      const uint32_t bits = Draw(draw, static_cast<uint32_t>(bins.begin) + i);
      const auto steps = static_cast<int32_t>((bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24));
      extras[i] = Mul(unit, static_cast<float>(steps));
    }
  });
}

}  // namespace hessboost
