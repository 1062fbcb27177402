// Which rows of a block go right at each split of some trees, as sets of bits.
#pragma once

#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "binning.h"
#include "trees.h"

namespace hessboost {

// A bit for each row of a block. Row r has bit r / 16 of word r % 16, so 16 adjacent keys give one bit of each word.
struct alignas(64) RowSet {
  static constexpr Index kWords = 16, kRows = 32 * kWords;
  std::array<int32_t, kWords> words;

  void Insert(Index row) { words[row % kWords] |= static_cast<int32_t>(1U << row / kWords); }
  void operator|=(const RowSet& other) {
    for (Index word = 0; word < kWords; ++word) words[word] |= other.words[word];
  }
};

struct alignas(64) RowInts : std::array<int32_t, RowSet::kRows> {};

// The vector that begins at `place`, which must be aligned.
template <class Vector>
typename Vector::Ints& VectorAt(const int32_t& place) {
  return *reinterpret_cast<typename Vector::Ints*>(const_cast<int32_t*>(&place));
}

// Splits with the same feature and threshold share a set, and a model has few thresholds for each feature.
class Conditions {
 public:
  // A row goes right if it is in either of these sets. Set 0 is always empty.
  struct Pair {
    int32_t present, missing;
  };

  explicit Conditions(const Trees& trees) : trees_(trees) {}

  Index size() const { return size_; }

  Pair Add(Index split) {
    const int32_t number = trees_.Feature(split);
    if (trees_.HasSet(split)) {
      Feature& feature = Find(number);
      feature.subsets.emplace_back(trees_.categories + split * trees_.category_words, size_);
      return {size_++, trees_.missing_left[split] ? 0 : feature.missing};
    }
    const int32_t threshold = trees_.threshold[split];
    const auto [entry, is_new] = known_.try_emplace(Index{number} << 32 | static_cast<uint32_t>(threshold));
    if (is_new) {
      Feature& feature = Find(number);
      feature.cuts.emplace_back(threshold, size_);
      entry->second = {size_++, feature.missing};
    }
    return {entry->second.present, trees_.missing_left[split] ? 0 : entry->second.missing};
  }

  // Call it after the last `Add`.
  void Sort() {
    for (auto& [number, feature] : features_) {
      std::sort(feature.cuts.begin(), feature.cuts.end());
      for (const auto& cut : feature.cuts) feature.thresholds.push_back(cut.first);
    }
  }

  // Fills `sets` for a block. `read(feature, rows, keys)` writes its keys.
  template <class Read>
  void Test(Range rows, const Read& read, RowSet* sets) const {
    RowInts keys{};
    std::vector<RowSet> by_value;
    sets[0] = {};
    for (const auto& entry : features_) {
      const Feature& feature = entry.second;
      read(entry.first, rows, keys.data());
      Vectorised([&](auto vector) {
        // One less than the missing key wraps round to the top.
        RowInts wrapped;
        for (Index row = 0; row < RowSet::kRows; ++row) wrapped[row] = static_cast<int32_t>(keys[row] - 1U);
        sets[feature.missing] = Above(vector, wrapped, kBeyondKey - 1);
        if (!feature.subsets.empty()) return TestSubsets(feature, keys, by_value, sets);
        if (static_cast<Index>(feature.cuts.size()) > 4 * vector.kSize)
          return TestManyCuts(feature, keys, by_value, sets);
        for (const auto& [threshold, set] : feature.cuts) sets[set] = Above(vector, keys, threshold);
      });
    }
  }

 private:
  // The second of each pair is the number of a set.
  struct Feature {
    int32_t missing = 0;
    std::vector<std::pair<int32_t, int32_t>> cuts;
    std::vector<int32_t> thresholds;
    std::vector<std::pair<const int32_t*, int32_t>> subsets;
  };

  Feature& Find(int32_t number) {
    Feature& feature = features_[number];
    if (feature.missing == 0) feature.missing = size_++;
    return feature;
  }

  template <class Vector>
  HESSBOOST_INLINE static RowSet Above(Vector /*type*/, const RowInts& keys, int32_t threshold) {
    RowSet set;
    for (Index word = 0; word < RowSet::kWords; word += Vector::kSize) {
      typename Vector::Ints bits{};
#pragma GCC unroll 32
      for (Index bit = 0; bit < 32; ++bit) {
        const auto above = VectorAt<Vector>(keys[bit * RowSet::kWords + word]) > threshold;
        bits = above ? bits | static_cast<int32_t>(1U << bit) : bits;
      }
      VectorAt<Vector>(set.words[word]) = bits;
    }
    return set;
  }

  // Groups the rows by how many thresholds they pass. Those above a threshold are then the union of the later groups.
  static void TestManyCuts(const Feature& feature, const RowInts& keys, std::vector<RowSet>& groups, RowSet* sets) {
    const auto size = static_cast<Index>(feature.cuts.size());
    RowInts passed;
    CountBelow(feature.thresholds.data(), size, keys.data(), 1, {0, RowSet::kRows}, passed.data());
    groups.assign(size + 1, {});
    for (Index row = 0; row < RowSet::kRows; ++row) groups[passed[row]].Insert(row);
    RowSet above{};
    for (Index cut = size - 1; cut >= 0; --cut) {
      above |= groups[cut + 1];
      sets[feature.cuts[cut].second] = above;
    }
  }

  // Groups the rows by level, with the missing ones last. A split lists the levels that go left.
  void TestSubsets(const Feature& feature, const RowInts& keys, std::vector<RowSet>& groups, RowSet* sets) const {
    const Index highest = std::max(*std::max_element(keys.begin(), keys.end()), 0);
    const Index words = std::min(highest / 32 + 1, trees_.category_words), levels = 32 * words;
    groups.assign(levels + 1, {});
    for (Index row = 0; row < RowSet::kRows; ++row) {
      groups[keys[row] == kMissingKey ? levels : std::clamp<Index>(keys[row], 0, levels - 1)].Insert(row);
    }
    for (const auto& [listed, set] : feature.subsets) {
      RowSet others = groups[levels];
      for (Index word = 0; word < words; ++word) {
        for (uint32_t bits = listed[word]; bits != 0; bits &= bits - 1)
          others |= groups[32 * word + __builtin_ctz(bits)];
      }
      for (Index word = 0; word < RowSet::kWords; ++word) sets[set].words[word] = ~others.words[word];
    }
  }

  const Trees& trees_;
  int32_t size_ = 1;
  std::map<int32_t, Feature> features_;
  std::unordered_map<Index, Pair> known_;
};

}  // namespace hessboost
