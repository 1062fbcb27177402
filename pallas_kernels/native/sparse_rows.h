// Binned rows of which only the unusual bins are stored, as pallas_kernels/sparse_rows.py lays them out.
#pragma once

#include "histogram.h"
#include "routing.h"

namespace hessboost {

// Every index that the arrays hold is clamped where it is read.
struct SparseRows {
  struct Feature {
    int32_t start, first_cell, usual_bin;
  };
  struct Entry {
    int32_t row, bin;
  };

  const int32_t *row_starts = nullptr, *cells = nullptr;
  const Feature* features = nullptr;
  const Entry* entries = nullptr;
  Index rows = 0, size = 0;

  explicit operator bool() const { return row_starts != nullptr; }

  Range Clamped(Index begin, Index end) const {
    return {std::clamp<Index>(begin, 0, size), std::clamp<Index>(end, 0, size)};
  }
  Range OfRow(Index row) const { return Clamped(row_starts[row], row_starts[row + 1]); }
  Range OfFeature(Index feature) const { return Clamped(features[feature].start, features[feature + 1].start); }

  // Calls `visit(row, bin)` for the feature's stored bins in these rows.
  template <class Visit>
  void ForEach(Index feature, Range wanted, const Visit& visit) const {
    const Range own = OfFeature(feature);
    const Entry* end = entries + std::max(own.begin, own.end);
    const auto is_before = [&](Entry entry) { return entry.row < wanted.begin; };
    for (const Entry* at = std::partition_point(entries + own.begin, end, is_before); at < end; ++at) {
      if (at->row >= wanted.end || at->row < wanted.begin) return;
      visit(at->row, at->bin & 0xFFFF);
    }
  }
};

// Sums the stored bins of the rows in `list`. The cell after the last gets the sum of the rows themselves.
inline void SumStored(const SparseRows& rows, Values values, const int32_t* list, Range listed, const Shape& shape,
                      Cell* histogram) {
  const auto last = static_cast<uint32_t>(shape.cells());
  for (Index pair = 0; pair < values.pairs; ++pair) {
    Cell *cells = histogram + pair * shape.stride(), total = 0;
    const int32_t *own = values.data + 2 * pair * rows.rows, *stored = rows.cells;
    std::fill_n(cells, last, 0);
    for (Index i = listed.begin; i < listed.end; ++i) {
      const Index row = list[i], far = list[std::min(i + 16, listed.end - 1)];
      const Range near = rows.OfRow(list[std::min(i + 8, listed.end - 1)]);
      __builtin_prefetch(rows.row_starts + far);
      __builtin_prefetch(own + 2 * far);
      __builtin_prefetch(stored + near.begin);
      __builtin_prefetch(stored + near.end);
      const Cell added = Join(own[2 * row], own[2 * row + 1]);
      for (Range at = rows.OfRow(row); at.begin < at.end; ++at.begin) {
        cells[std::min<uint32_t>(stored[at.begin], last)] += added;
      }
      total += added;
    }
    cells[last] = total;
  }
}

// As for dense rows. `shape` has every feature. A feature's usual bin gets what its others leave of the total.
template <class Finish>
void BuildHistogram(Team& team, const SparseRows& rows, Values values, const int32_t* list, Range listed,
                    const Shape& shape, Cell* histogram, const Finish& finish) {
  const Range columns{0, shape.columns()};
  const Index additions = listed.size() * CeilDiv(rows.size, std::max<Index>(rows.rows, 1));
  const Index parts = team.Parts(additions, std::max(shape.cells(), kHistogramGrain));
  const Index slices = std::min(team.Parts(8 * values.pairs * shape.cells(), kHistogramGrain), columns.size());
  const Index size = values.pairs * shape.stride(), last = shape.cells();
  const Scratch<Cell> partial(parts - 1, size);
  team.Run(parts, [&](Index part) {
    SumStored(rows, values, list, listed.Part(part, parts), shape, part == 0 ? histogram : &partial[(part - 1) * size]);
  });
  const auto add_parts = [&](Range cells) {
    for (Index part = 1; part < parts; ++part) {
      Combine(histogram, &partial[(part - 1) * size], shape, values.pairs, cells, std::plus<>());
    }
  };
  add_parts({last, last + 1});
  team.Run(slices, [&](Index slice) {
    const Range own = shape.Slice(slice, slices);
    add_parts(shape.Cells(own));
    for (Index pair = 0; pair < values.pairs; ++pair) {
      Cell* cells = histogram + pair * shape.stride();
      for (Index column = own.begin; column < own.end; ++column) {
        const Range bins = shape[column].cells;
        const Cell stored = std::accumulate(cells + bins.begin, cells + bins.end, Cell{0});
        cells[bins.begin + rows.features[column].usual_bin] += cells[last] - stored;
      }
    }
    finish(slice, own);
  });
}

// Partitions rows by one feature at a time.
class SparseRouter {
 public:
  explicit SparseRouter(const SparseRows& rows) : rows_(rows), marks_(rows.rows) {}

  // Marks the rows that go the other way than the usual bin does. Each split has its own mark, so none is erased.
  auto Choose(Index feature, Rule rule) {
    if (++mark_ == 0) std::fill(marks_.begin(), marks_.end(), mark_++);
    const bool usual = rule.GoesLeft(rows_.features[feature].usual_bin);
    rows_.ForEach(feature, {0, rows_.rows}, [&, marks = marks_.data(), mark = mark_](Index row, int32_t bin) {
      marks[row] = rule.GoesLeft(bin) != usual ? mark : 0;
    });
    return [marks = marks_.data(), mark = mark_, usual](Index row) { return (marks[row] == mark) != usual; };
  }

 private:
  const SparseRows& rows_;
  std::vector<uint8_t> marks_;
  uint8_t mark_ = 0;
};

}  // namespace hessboost
