// Histograms of a list of rows.
#pragma once

#include <array>
#include <vector>

#include "rows.h"
#include "scratch.h"
#include "team.h"

namespace hessboost {

// Where some columns lie in a row and in a histogram. A histogram has `stride` cells for each pair of values.
class Shape {
 public:
  struct Entry {
    int32_t field;
    Range cells;
  };

  void Add(int32_t field, Index bins) {
    columns_.push_back({field, {cells_, cells_ + bins}});
    // Room for any bin that the field can hold, so that the inner loop needs no check; and for one more cell.
    stride_ = std::max(stride_, cells_ + std::max<Index>(bins + 1, IsWide(field) ? 1 << 16 : 1 << 8));
    cells_ += bins;
  }

  const Entry& operator[](Index column) const { return columns_[column]; }
  Index columns() const { return static_cast<Index>(columns_.size()); }
  Index cells() const { return cells_; }
  Index stride() const { return stride_; }
  Range Cells(Range columns) const {
    return columns.size() == 0 ? Range{}
                               : Range{columns_[columns.begin].cells.begin, columns_[columns.end - 1].cells.end};
  }
  // One of `slices` ranges of columns with about as many cells each. It may be empty.
  Range Slice(Index slice, Index slices) const {
    const Range own = Range{0, cells_}.Part(slice, slices);
    const auto first_from = [&](Index cell) {
      const auto is_before = [&](const Entry& column) { return column.cells.begin < cell; };
      return std::partition_point(columns_.begin(), columns_.end(), is_before) - columns_.begin();
    };
    return {first_from(own.begin), first_from(own.end)};
  }

 private:
  std::vector<Entry> columns_;
  Index cells_ = 0, stride_ = 0;
};

// int32[pairs, rows, 2].
struct Values {
  const int32_t* data;
  Index pairs;
};

// Rows are added a block at a time, to a few columns at a time: their cells then stay in the first cache, and their
// addresses in registers.
constexpr Index kBlockRows = 1024;
constexpr Index kGroupColumns = 8;
constexpr Index kPrefetchRows = 24;

struct RowBlock {
  std::array<const uint8_t*, kBlockRows + kPrefetchRows> row;
  std::array<Cell, kBlockRows> added;
  Index size;
};

template <class Bin, int kColumns, bool kAdjacent>
void AddGroup(const RowBlock& block, const Shape::Entry* columns, Cell* cells) {
  std::array<Cell*, kColumns> own;
  std::array<Index, kColumns> offset;
  for (int k = 0; k < kColumns; ++k) {
    own[k] = cells + columns[k].cells.begin;
    offset[k] = kAdjacent ? (columns[0].field >> 1) + k * sizeof(Bin) : columns[k].field >> 1;
  }
  for (Index i = 0, size = block.size; i < size; ++i) {
    __builtin_prefetch(block.row[i + kPrefetchRows] + offset[kColumns - 1]);
    const uint8_t* row = block.row[i];
    const Cell added = block.added[i];
    for (int k = 0; k < kColumns; ++k) own[k][ReadBin<Bin>(row + offset[k])] += added;
  }
}

template <int kColumns = kGroupColumns>
void AddNarrowGroup(const RowBlock& block, const Shape::Entry* columns, Index count, Cell* cells) {
  if constexpr (kColumns > 1) {
    if (count < kColumns) return AddNarrowGroup<kColumns - 1>(block, columns, count, cells);
  }
  bool adjacent = true;
  for (int k = 1; k < kColumns; ++k) adjacent &= columns[k].field == columns[0].field + 2 * k;
  (adjacent ? AddGroup<uint8_t, kColumns, true> : AddGroup<uint8_t, kColumns, false>)(block, columns, cells);
}

inline void AddBlock(const RowBlock& block, const Shape& shape, Range columns, Cell* cells) {
  for (Index first = columns.begin, count = 1; first < columns.end; first += count) {
    count = 1;
    if (IsWide(shape[first].field)) {
      AddGroup<uint16_t, 1, true>(block, &shape[first], cells);
      continue;
    }
    const Index left = columns.end - first, even = CeilDiv(left, CeilDiv(left, kGroupColumns));
    while (count < even && !IsWide(shape[first + count].field)) ++count;
    AddNarrowGroup(block, &shape[first], count, cells);
  }
}

// Sets these columns of a histogram to the sums over the rows in `list`.
inline void SumRows(const Rows& rows, Values values, const int32_t* list, Range listed, const Shape& shape,
                    Range columns, Cell* histogram) {
  const Range cells = shape.Cells(columns);
  for (Index pair = 0; pair < values.pairs; ++pair) {
    std::fill_n(histogram + pair * shape.stride() + cells.begin, cells.size(), 0);
  }
  RowBlock block;
  for (Index first = listed.begin; first < listed.end; first += kBlockRows) {
    block.size = std::min(kBlockRows, listed.end - first);
    for (Index i = 0; i < block.size + kPrefetchRows; ++i) {
      block.row[i] = rows.bytes + list[std::min(first + i, listed.end - 1)] * rows.stride;
    }
    for (Index pair = 0; pair < values.pairs; ++pair) {
      const int32_t* own = values.data + 2 * pair * rows.count;
      for (Index i = 0; i < block.size; ++i) {
        const Index row = list[first + i];
        block.added[i] = Join(own[2 * row], own[2 * row + 1]);
      }
      AddBlock(block, shape, columns, histogram + pair * shape.stride());
    }
  }
}

// Applies `operation(cell, other cell)` to these cells of every pair.
template <class Operation>
void Combine(Cell* histogram, const Cell* other, const Shape& shape, Index pairs, Range cells, Operation operation) {
  Vectorised([=, stride = shape.stride()] {
    for (Index pair = 0; pair < pairs; ++pair) {
      for (Index cell = pair * stride + cells.begin; cell < pair * stride + cells.end; ++cell) {
        histogram[cell] = operation(histogram[cell], other[cell]);
      }
    }
  });
}

// Additions that repay a thread.
constexpr Index kHistogramGrain = 1 << 13;

// Fills `histogram` from the rows in `list`, and calls `finish(slice, columns)` for slices of the columns as they
// become complete, on the thread that has them in its cache. There are at most `team.size()` slices.
//
// Threads divide the columns of a short list. A long one they divide by rows, so that each row is fetched just once.
template <class Finish>
void BuildHistogram(Team& team, const Rows& rows, Values values, const int32_t* list, Range listed, const Shape& shape,
                    Cell* histogram, const Finish& finish) {
  const Range columns{0, shape.columns()};
  const Index additions = listed.size() * shape.columns(), cells = std::max<Index>(shape.cells(), 1);
  const Index slices = std::min(team.Parts(values.pairs * (additions + 8 * cells), kHistogramGrain), columns.size());
  const bool has_own_lines = columns.size() >= 64 * slices;
  const Index parts = has_own_lines ? 1 : team.Parts(additions, std::max(16 * cells, kHistogramGrain));
  if (parts == 1) {
    return team.Run(slices, [&](Index slice) {
      SumRows(rows, values, list, listed, shape, columns.Part(slice, slices), histogram);
      finish(slice, columns.Part(slice, slices));
    });
  }
  const Index size = values.pairs * shape.stride(), across = std::max<Index>(slices / parts, 1);
  const Scratch<Cell> partial(parts - 1, size);
  team.Run(parts * across, [&](Index job) {
    const Index part = job / across;
    Cell* own = part == 0 ? histogram : &partial[(part - 1) * size];
    SumRows(rows, values, list, listed.Part(part, parts), shape, columns.Part(job % across, across), own);
  });
  team.Run(slices, [&](Index slice) {
    const Range own = columns.Part(slice, slices);
    for (Index part = 1; part < parts; ++part) {
      Combine(histogram, &partial[(part - 1) * size], shape, values.pairs, shape.Cells(own), std::plus<>());
    }
    finish(slice, own);
  });
}

}  // namespace hessboost
