// The calls of training. Each operation's package in pallas_kernels documents its arrays, and its cpu.py the rest.
#include "grower.h"
#include "leaf_sums.h"
#include "search_calls.h"

namespace hessboost {
namespace {

Range ReadRange(Index begin, Index size, Index rows) {
  Check(begin >= 0 && size >= 0 && begin + size <= rows, "a range must lie within the list of rows");
  return {begin, begin + size};
}

// Copies the entries that name rows, and returns how many those are.
Index ListRows(const int32_t* order, Range range, Index rows, int32_t* list) {
  Index count = 0;
  for (Index place = range.begin; place < range.end; ++place) {
    const int32_t row = list[count] = order[place];
    count += static_cast<Index>((row >= 0) & (row < rows));
  }
  return count;
}

// As `make_rule` packs it.
Rule ReadRule(int32_t rule, const int32_t* set, Index words) {
  return {rule >> 3, (rule & 1) != 0, (rule & 2) != 0 && words > 0 ? set : nullptr, words};
}

// `layout` has each column's field, first window and bins.
void Accumulate(Team& team, Ints<6> histograms, Ints<2> words, Ints<4> values, Ints<2> order, Ints<3> ranges,
                Ints<2> layout, Out<Ints<6>> result) {
  const Rows rows = ReadRows(words);
  const Index members = Size(histograms, 0), slots = Size(histograms, 1), pairs = Size(histograms, 2);
  const Index windows = Size(histograms, 4), nodes = Size(ranges, 1);
  CheckShape("histograms", histograms, {members, slots, pairs, kWindow, windows, 2});
  CheckShape("values", values, {members, pairs, rows.count, 2});
  CheckShape("order", order, {members, rows.count});
  CheckShape("row_ranges", ranges, {members, nodes, 3});
  CheckShape("layout", layout, {std::max<Index>(Size(layout, 0), 1), 3});
  StartFrom("the result", histograms, result);
  Shape shape;
  for (Index column = 0; column < Size(layout, 0); ++column) {
    const int32_t* own = At(layout, column);
    const bool fits = own[1] >= 0 && own[2] > 0 && own[1] + CeilDiv(own[2], kWindow) <= windows;
    Check(rows.Has(own[0]) && fits, "each column must lie within a row and within a histogram");
    shape.Add(own[0], own[2]);
  }
  team.RunMembers(members, team.Parts(rows.count * shape.columns(), kHistogramGrain), [&](Index member, Team& own) {
    const Scratch<int32_t> list(rows.count);
    const Scratch<Cell> cells(pairs, shape.stride());
    for (Index node = 0; node < nodes; ++node) {
      const int32_t* range = At(ranges, member) + 3 * node;
      if (range[1] == 0) continue;
      Check(range[2] >= 0 && range[2] < slots, "there is no such slot");
      const Index count =
          ListRows(At(order, member), ReadRange(range[0], range[1], rows.count), rows.count, list.data());
      const auto add = [&](Index /*slice*/, Range columns) {
        for (Index pair = 0; pair < pairs; ++pair) {
          auto* sums =
              reinterpret_cast<uint32_t*>(At(*result, member)) + (range[2] * pairs + pair) * kWindow * windows * 2;
          for (Index column = columns.begin; column < columns.end; ++column) {
            const Index window = At(layout, column)[1];
            for (Index bin = 0; bin < shape[column].cells.size(); ++bin) {
              const Cell cell = cells[pair * shape.stride() + shape[column].cells.begin + bin];
              uint32_t* sum = sums + 2 * (bin % kWindow * windows + window + bin / kWindow);
              sum[0] += First(cell);
              sum[1] += Second(cell);
            }
          }
        }
      };
      BuildHistogram(own, rows, {At(values, member), pairs}, list.data(), {0, count}, shape, cells.data(), add);
    }
  });
}

void Store(Team& /*team*/, Ints<6> histograms, Ints<6> sums, Ints<2> slots, Out<Ints<6>> result) {
  const Index members = Size(histograms, 0), nodes = Size(slots, 1), pairs = Size(histograms, 2);
  const Index windows = Size(histograms, 4), size = pairs * kWindow * windows * 2;
  CheckShape("histograms", histograms, {members, Size(histograms, 1), pairs, kWindow, windows, 2});
  CheckShape("sums", sums, {members, nodes, pairs, kWindow, windows, 2});
  CheckShape("slots", slots, {members, nodes});
  StartFrom("the result", histograms, result);
  for (Index place = 0; place < members * nodes; ++place) {
    const Index slot = slots.typed_data()[place];
    Check(slot < Size(histograms, 1), "there is no such slot");
    if (slot >= 0) std::copy_n(sums.typed_data() + place * size, size, At(*result, place / nodes) + slot * size);
  }
}

void Route(Team& team, Ints<2> order, Ints<2> words, Bytes columns, Ints<3> splits, Ints<3> sets, Out<Ints<2>> result,
           Out<Ints<3>> counts) {
  const Rows rows = ReadRows(words, columns);
  const Index members = Size(order, 0), width = Size(splits, 1), set_words = Size(sets, 2);
  CheckShape("order", order, {members, rows.count});
  CheckShape("splits", splits, {members, width, 4});
  CheckShape("categories", sets, {members, width, set_words});
  CheckShape("the counts", *counts, {members, width, 2});
  StartFrom("the result", order, result);
  std::fill_n(counts->typed_data(), counts->element_count(), 0);
  team.RunMembers(members, team.Parts(rows.count, kRoutingGrain), [&](Index member, Team& own) {
    const Scratch<int32_t> spare(rows.count, 2);
    int32_t* list = At(*result, member);
    for (Index place = 0; place < width; ++place) {
      const int32_t* split = At(splits, member) + 4 * place;
      if (split[3] == 0) continue;
      Check(rows.Has(split[0]), "each column must lie within a row");
      const Range range = ReadRange(split[2], split[3], rows.count);
      const Index end = range.begin + ListRows(list, range, rows.count, list + range.begin);
      const Rule rule = ReadRule(split[1], At(sets, member) + place * set_words, set_words);
      const Index middle = Partition(own, list, {range.begin, end}, spare.data(), rows[split[0]], rule);
      if (end < range.end) std::copy_backward(list + middle, list + end, list + range.end);
      At(*counts, member)[2 * place] = static_cast<int32_t>(middle - range.begin);
      At(*counts, member)[2 * place + 1] = static_cast<int32_t>(end - middle);
    }
  });
}

// Stretches of rows, short enough to stay in the cache, are partitioned by every split in turn.
void Locate(Team& team, Ints<2> words, Ints<2> child, Ints<2> field, Ints<2> rule, Ints<3> sets, Out<Ints<2>> result) {
  constexpr Index kStretch = 4096;
  const Rows rows = ReadRows(words);
  const Index members = Size(child, 0), nodes = Size(child, 1), set_words = Size(sets, 2);
  const Index stretches = CeilDiv(rows.count, kStretch);
  CheckShape("child", child, {members, std::max<Index>(nodes, 1)});
  CheckShape("field", field, {members, nodes});
  CheckShape("rule", rule, {members, nodes});
  CheckShape("categories", sets, {members, nodes, set_words});
  CheckShape("the result", *result, {members, rows.count});
  team.Run(members * stretches, [&](Index job) {
    const Index member = job / stretches;
    const Range own = Range{0, rows.count}.Part(job % stretches, stretches);
    const Scratch<int32_t> list(kStretch, 3);
    std::iota(list.data(), list.data() + own.size(), static_cast<int32_t>(own.begin));
    Team alone;
    for (std::vector<std::pair<Index, Range>> waiting{{0, {0, own.size()}}}; !waiting.empty();) {
      const auto [node, range] = waiting.back();
      waiting.pop_back();
      const Index left = At(child, member)[node];
      if (left <= 0 || range.size() == 0) {
        for (Index i = range.begin; i < range.end; ++i) At(*result, member)[list[i]] = static_cast<int32_t>(node);
        continue;
      }
      Check(left > node && left + 1 < nodes, "a node's children must come after it");
      Check(rows.Has(At(field, member)[node]), "each column must lie within a row");
      const Rule sides = ReadRule(At(rule, member)[node], At(sets, member) + node * set_words, set_words);
      const Index middle = Partition(alone, list.data(), range, &list[kStretch], rows[At(field, member)[node]], sides);
      waiting.insert(waiting.end(), {{left, {range.begin, middle}}, {left + 1, {middle, range.end}}});
    }
  });
}

void LeafSums(Team& team, Ints<2> leaf, Floats<3> first, Floats<3> second, Floats<3> factors, Out<Ints<6>> result) {
  const Index members = Size(leaf, 0), rows = Size(leaf, 1), outputs = Size(first, 1);
  const Index blocks = std::max<Index>(Size(*result, 2), 1), leaves = std::max<Index>(Size(*result, 5), 1);
  CheckShape("first", first, {members, outputs, rows});
  CheckShape("second", second, {members, outputs, rows});
  CheckShape("factors", factors, {members, outputs, 2});
  CheckShape("the result", *result, {members, outputs, blocks, 2, 3, leaves});
  const auto sum = [&](Index job) {
    const Index column = job / blocks;
    const float* factor = factors.typed_data() + 2 * column;
    SumLeaves(At(leaf, column / outputs), first.typed_data() + column * rows, second.typed_data() + column * rows,
              {factor[0], factor[1]}, Range{0, rows}.Part(job % blocks, blocks), leaves,
              result->typed_data() + job * 6 * leaves);
  };
  team.Run(members * outputs * blocks, sum, team.Parts(members * outputs * rows, 1 << 14));
}

// `table` has each feature's field, room for bins, monotone sign, and place in `levels` or -1.
std::vector<Feature> ReadFeatures(const Rows& rows, const SparseRows& sparse, const Ints<2>& table,
                                  const Ints<2>& edges, const Ints<1>& levels, Index category_words) {
  CheckShape("features", table, {std::max<Index>(Size(edges, 0), 1), 4});
  std::vector<Feature> features;
  for (Index feature = 0; feature < Size(table, 0); ++feature) {
    const int32_t *own = At(table, feature), *cuts = At(edges, feature);
    const bool categorical = own[3] >= 0;
    Check(own[1] > 0 && own[1] <= 1 << 16, "a feature has from 1 to 65,536 bins");
    Check(!categorical || (own[3] < Size(levels, 0) && own[1] <= 32 * category_words), "the levels do not fit");
    Index bins = 0;
    if (sparse) {
      const SparseRows::Feature& stored = sparse.features[feature];
      bins = Index{sparse.features[feature + 1].first_cell} - stored.first_cell;
      Check(stored.usual_bin >= 0 && stored.usual_bin < bins && bins <= own[1], "a sparse feature's bins do not fit");
    } else {
      Check(rows.Has(own[0]), "each column must lie within a row");
      bins = categorical ? Index{levels.typed_data()[own[3]]} + 1
                         : std::lower_bound(cuts, cuts + Size(edges, 1), kBeyondKey) - cuts + 2;
    }
    features.push_back({own[0], static_cast<int32_t>(std::clamp<Index>(bins, 1, own[1])), own[2], categorical});
  }
  return features;
}

// See hessboost_jax/_grower/native.py.
void Grow(Team& team, Ints<2> words, HESSBOOST_SPARSE_ROWS, Bytes columns, Ints<2> features, Ints<2> edges,
          Ints<1> levels, Flags<2> sets, Ints<1> form, Ints<1> settings, Ints<4> values, Flags<2> active,
          Floats<2> reals, Ints<2> integers, Out<Ints<3>> splits, Out<Ints<3>> leaves, Out<Ints<3>> categories,
          Out<Ints<1>> num_leaves, Out<Ints<2>> leaf_of_row) {
  const Rows rows = ReadRows(words, columns);
  const Index members = Size(values, 0), pairs = Size(values, 1), set_words = Size(*categories, 2);
  const Index room = std::max<Index>(Size(*leaves, 1), 1);
  CheckShape("sets", sets, {Size(sets, 0), Size(features, 0)});
  CheckShape("settings", settings, {4});
  CheckShape("values", values, {members, pairs, rows.count, 2});
  CheckShape("active", active, {members, rows.count});
  CheckShape("reals", reals, {members, 16});
  CheckShape("integers", integers, {members, 8});
  CheckShape("the splits", *splits, {members, room - 1, 5});
  CheckShape("the leaves", *leaves, {members, room, 5});
  CheckShape("the categories", *categories, {members, room - 1, set_words});
  CheckShape("the counts of leaves", *num_leaves, {members});
  CheckShape("the rows' leaves", *leaf_of_row, {members, rows.count});
  const int32_t* kind = settings.typed_data();
  const int32_t longest = std::max(kind[3], 0);
  const SparseRows sparse = ReadSparseRows(rows.count, Size(features, 0), row_starts, cells, by_feature, entries);
  const Plan plan{rows,
                  sparse,
                  ReadFeatures(rows, sparse, features, edges, levels, set_words),
                  sets.typed_data(),
                  Size(sets, 0),
                  ReadFormula(form, pairs),
                  kind[0] != 0,
                  kind[1] != 0,
                  kind[2] != 0,
                  room,
                  set_words};
  for (auto* table : {&*splits, &*leaves, &*categories}) std::fill_n(table->typed_data(), table->element_count(), 0);
  const Index useful = team.Parts(pairs * rows.count * Size(features, 0), 16 * kHistogramGrain);
  team.RunMembers(members, useful, [&](Index member, Team& own) {
    const float* real = At(reals, member);
    const int32_t* whole = At(integers, member);
    const auto seed = [&](Index place) { return static_cast<uint32_t>(whole[place]); };
    const TreeInputs inputs{{At(values, member), pairs},
                            At(active, member),
                            ReadLimits(real, 8),
                            {real[8], real[9], real[10], whole[0], whole[1], longest},
                            real[11],
                            real[12],
                            real[13],
                            real[14],
                            real[15],
                            seed(2),
                            seed(3),
                            seed(4),
                            seed(5),
                            whole[6],
                            whole[7]};
    const Tree tree{reinterpret_cast<Tree::SplitRecord*>(At(*splits, member)),
                    reinterpret_cast<Tree::LeafRecord*>(At(*leaves, member)), At(*categories, member),
                    At(*num_leaves, member), At(*leaf_of_row, member)};
    Grower(own, plan, inputs, tree).Grow();
  });
}

}  // namespace
}  // namespace hessboost

HESSBOOST_CALL(hessboost_accumulate, hessboost::Accumulate)
HESSBOOST_CALL(hessboost_store, hessboost::Store)
HESSBOOST_CALL(hessboost_search, hessboost::Search)
HESSBOOST_CALL(hessboost_search_level, hessboost::SearchLevel)
HESSBOOST_CALL(hessboost_route, hessboost::Route)
HESSBOOST_CALL(hessboost_locate, hessboost::Locate)
HESSBOOST_CALL(hessboost_leaf_sums, hessboost::LeafSums)
HESSBOOST_CALL(hessboost_grow, hessboost::Grow)

HESSBOOST_EXPORT void hessboost_limit_threads(int threads) { hessboost::most_threads = threads; }
HESSBOOST_EXPORT void hessboost_limit_lanes(int lanes) { hessboost::most_lanes = lanes; }
