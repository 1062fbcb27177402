// The calls that read rows: binning, walks of trees and SHAP values. pallas_kernels/forest documents the trees.
#include "calls.h"
#include "forest.h"
#include "tree_shap.h"

namespace hessboost {
namespace {

void CountBelowCall(Team& team, Ints<2> tables, Ints<2> keys, Out<Ints<2>> counts) {
  const Index rows = Size(keys, 0), columns = Size(keys, 1);
  CheckShape("tables", tables, {columns, Size(tables, 1)});
  CheckShape("the result", *counts, {rows, columns});
  const Index threads = team.Parts(rows * columns, 1 << 13), jobs = 4 * threads;
  const auto count = [&](Index job) {
    const Range own = Range{0, rows}.Part(job, jobs);
    CountBelow(tables.typed_data(), Size(tables, 1), keys.typed_data(), columns, own, counts->typed_data());
  };
  team.Run(jobs, count, threads);
}

// The arguments that every walk begins with.
#define HESSBOOST_TREES                                                                                       \
  Ints<3> feature, Ints<3> threshold, Flags<3> missing_left, Ints<3> left, Ints<3> right, Ints<4> categories, \
      Ints<2> depth, Flags<1> is_categorical

Trees ReadTrees(HESSBOOST_TREES) {
  const std::vector<Index> shape{Size(depth, 0), Size(depth, 1), Size(feature, 2)};
  CheckShape("feature", feature, shape);
  CheckShape("threshold", threshold, shape);
  CheckShape("missing_left", missing_left, shape);
  CheckShape("left", left, shape);
  CheckShape("right", right, shape);
  CheckShape("categories", categories, {shape[0], shape[1], shape[2], Size(categories, 3)});
  Check(Size(is_categorical, 0) > 0 && shape[2] < 1 << 30, "there must be a feature, and under 2**30 splits");
  return {feature.typed_data(), threshold.typed_data(),      missing_left.typed_data(),
          left.typed_data(),    right.typed_data(),          categories.typed_data(),
          depth.typed_data(),   is_categorical.typed_data(), shape[2],
          Size(categories, 3),  Size(is_categorical, 0)};
}

auto KeyReader(const Trees& trees, const Ints<2>& keys) {
  CheckShape("keys", keys, {Size(keys, 0), trees.features});
  return [table = keys.typed_data(), features = trees.features](Index feature, Range rows, int32_t* found) {
    for (Index row = rows.begin; row < rows.end; ++row) *found++ = table[row * features + feature];
  };
}

// Adds the `marked` rounds to `sums`, float32[outputs, rows], in order.
template <class Read>
void AddMarked(Team& team, const Trees& trees, const Ints<2>& depth, const Floats<4>& values, const Flags<1>& marked,
               Index rows, const Read& read, Floats<2>& sums) {
  const Index rounds = Size(depth, 0), count = Size(depth, 1), per_leaf = Size(values, 3);
  CheckShape("values", values, {rounds, count, trees.splits + 1, per_leaf});
  CheckShape("marked", marked, {rounds});
  CheckShape("sums", sums, {count * per_leaf, rows});
  std::vector<Index> chosen;
  for (Index tree = 0; tree < rounds * count; ++tree) {
    if (marked.typed_data()[tree / count]) chosen.push_back(tree);
  }
  WalkForest(team, trees, chosen, rows, read, [&](Index tree, Range own, const auto& leaf) {
    for (Index k = 0; k < per_leaf; ++k) {
      const float* __restrict table = values.typed_data() + tree * (trees.splits + 1) * per_leaf + k;
      float* __restrict sum = sums.typed_data() + (tree % count * per_leaf + k) * rows + own.begin;
      for (Index i = 0; i < own.size(); ++i) sum[i] += Flush(table[leaf(i) * per_leaf]);
    }
  });
}

void AddRounds(Team& team, HESSBOOST_TREES, Floats<4> values, Flags<1> marked, Floats<2> sums, Ints<2> keys,
               Out<Floats<2>> result) {
  const Trees trees = ReadTrees(feature, threshold, missing_left, left, right, categories, depth, is_categorical);
  StartFrom("the result", sums, result);
  AddMarked(team, trees, depth, values, marked, Size(keys, 0), KeyReader(trees, keys), *result);
}

// A bin stands for its highest key, or for its level. `table` has each feature's field and its place in `levels`;
// and, if the edges are ragged, the places of its first and its last in the one row of `edges`.
void AddBinnedRounds(Team& team, HESSBOOST_TREES, Floats<4> values, Flags<1> marked, Floats<2> sums, Ints<2> words,
                     HESSBOOST_SPARSE_ROWS, Ints<2> table, Ints<2> edges, Ints<2> levels, Out<Floats<2>> result) {
  const Trees trees = ReadTrees(feature, threshold, missing_left, left, right, categories, depth, is_categorical);
  const Rows rows = ReadRows(words);
  const SparseRows sparse = ReadSparseRows(rows.count, trees.features, row_starts, cells, by_feature, entries);
  const bool ragged = Size(table, 1) == 4;
  CheckShape("features", table, {trees.features, ragged ? 4 : 2});
  CheckShape("edges", edges, {ragged ? 1 : trees.features, std::max<Index>(Size(edges, 1), 1)});
  StartFrom("the result", sums, result);
  const auto read = [&](Index number, Range own, int32_t* keys) {
    const int32_t field = At(table, number)[0], place = At(table, number)[1];
    const bool coded = trees.is_categorical[number], as_it_is = coded && levels.element_count() == 0;
    Check(!coded || as_it_is || (place >= 0 && place < Size(levels, 0)), "a categorical feature has no levels");
    const Index begin = ragged ? At(table, number)[2] : 0, end = ragged ? At(table, number)[3] : Size(edges, 1) - 1;
    Check(0 <= begin && begin <= end && end < Size(edges, 1), "a feature's edges must lie within the table");
    const int32_t* known = coded && !as_it_is ? At(levels, place) : At(edges, ragged ? 0 : number) + begin;
    const Index last = coded ? Size(levels, 1) - 1 : end - begin, skipped = coded ? 0 : 1;
    const auto key = [=](int32_t bin) {
      if (bin == 0) return kMissingKey;
      return as_it_is ? bin : known[std::min(bin - skipped, last)];
    };
    if (sparse) {
      std::fill_n(keys, own.size(), key(sparse.features[number].usual_bin & 0xFFFF));
      return sparse.ForEach(number, own, [&](Index row, int32_t bin) { keys[row - own.begin] = key(bin); });
    }
    Check(rows.Has(field), "each column must lie within a row");
    const Column column = rows[field];
    for (Index row = own.begin; row < own.end; ++row) *keys++ = key(column[row]);
  };
  AddMarked(team, trees, depth, values, marked, rows.count, read, *result);
}

void LeafIndices(Team& team, HESSBOOST_TREES, Ints<2> keys, Out<Ints<3>> result) {
  const Trees trees = ReadTrees(feature, threshold, missing_left, left, right, categories, depth, is_categorical);
  const Index rows = Size(keys, 0);
  CheckShape("the result", *result, {Size(depth, 0), Size(depth, 1), rows});
  std::vector<Index> every(depth.element_count());
  std::iota(every.begin(), every.end(), 0);
  WalkForest(team, trees, every, rows, KeyReader(trees, keys), [&](Index tree, Range own, const auto& leaf) {
    int32_t* found = result->typed_data() + tree * rows + own.begin;
    for (Index i = 0; i < own.size(); ++i) found[i] = leaf(i);
  });
}

// `splits` has a `ShapSplit` for each. `sizes` has each tree's splits in use, and where its points begin and end.
void ShapValues(Team& team, HESSBOOST_TREES, Ints<3> splits, Ints<2> sizes, Floats<1> points, Floats<1> weights,
                Ints<3> keys, Out<Floats<3>> result) {
  const Trees trees = ReadTrees(feature, threshold, missing_left, left, right, categories, depth, is_categorical);
  const auto count = static_cast<Index>(depth.element_count());
  const Range blocks{0, Size(keys, 0)};
  CheckShape("splits", splits, {count, trees.splits, 6});
  CheckShape("sizes", sizes, {count, 3});
  CheckShape("weights", weights, {Size(points, 0)});
  CheckShape("keys", keys, {blocks.end, trees.features, kShapRows});
  CheckShape("the result", *result, {blocks.end, trees.features, kShapRows});
  std::fill_n(result->typed_data(), result->element_count(), 0);
  const Index jobs = std::max(std::min(blocks.end, team.size()), blocks.end / 32);
  team.Run(jobs, [&](Index job) {
    const Range own = blocks.Part(job, jobs);
    TreeShap shap(trees);
    for (Index tree = 0; tree < count; ++tree) {
      const int32_t* size = sizes.typed_data() + 3 * tree;
      Check(size[1] >= 0 && size[1] <= size[2] && size[2] <= Size(points, 0), "there are no such points");
      shap.Start(tree, reinterpret_cast<const ShapSplit*>(splits.typed_data()),
                 std::clamp<Index>(size[0], 0, trees.splits),
                 {points.typed_data() + size[1], weights.typed_data() + size[1], size[2] - size[1]});
      for (Index block = own.begin; block < own.end; ++block) {
        Vectorised([&](auto /*vector*/) { shap.Add(At(keys, block), At(*result, block)); });
      }
    }
  });
}

}  // namespace
}  // namespace hessboost

HESSBOOST_CALL(hessboost_count_below, hessboost::CountBelowCall)
HESSBOOST_CALL(hessboost_add_rounds, hessboost::AddRounds)
HESSBOOST_CALL(hessboost_add_binned_rounds, hessboost::AddBinnedRounds)
HESSBOOST_CALL(hessboost_leaf_indices, hessboost::LeafIndices)
HESSBOOST_CALL(hessboost_tree_shap, hessboost::ShapValues)
