// Column sampling by depth and by node, as `subsample` of pallas_kernels/best_feature.
#pragma once

#include <vector>

#include "numbers.h"

namespace hessboost {

// Narrows `chosen`, a flag for each of `features`, to the `share` of its candidates with the lowest draws.
inline void Subsample(std::vector<uint8_t>& chosen, const std::vector<int32_t>& features, float share, uint32_t seed) {
  if (share >= 1) return;
  std::vector<uint32_t> draws;
  for (size_t k = 0; k < features.size(); ++k) {
    if (chosen[k] != 0) draws.push_back(Draw(seed, features[k]));
  }
  const Index count = std::max(Truncate(Mul(static_cast<float>(draws.size()), share) + 0.5F), 1);
  if (count >= static_cast<Index>(draws.size())) return;
  std::nth_element(draws.begin(), draws.begin() + count, draws.end());
  for (size_t k = 0; k < features.size(); ++k) {
    if (Draw(seed, features[k]) >= draws[count]) chosen[k] = 0;
  }
}

}  // namespace hessboost
