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

// A strip of a block of rows is copied first, so that their cache misses overlap. It is then added to a few columns at
// a time: their cells stay in the first cache, and their addresses in registers.
constexpr Index kBlockRows = 512;
constexpr Index kStripBytes = 32;
constexpr Index kGroupColumns = 8;

struct Strip {
  alignas(64) std::array<uint8_t, kBlockRows * kStripBytes> bytes;
  // Where in a row it begins.
  Index offset, rows;
};

template <class Bin, int kColumns, bool kAdjacent>
void AddGroup(const Strip& strip, const Cell* added, const Shape::Entry* columns, Cell* cells) {
  const Index first = columns[0].field >> 1;
  std::array<Cell*, kColumns> own;
  std::array<Index, kColumns> offset;
  for (int k = 0; k < kColumns; ++k) {
    own[k] = cells + columns[k].cells.begin;
    offset[k] = kAdjacent ? k : (columns[k].field >> 1) - first;
    // Hides the sum from the compiler, which would add its parts up again for every row.
    asm("" : "+r"(own[k]));
  }
  const uint8_t* row = &strip.bytes[first - strip.offset];
  for (const Cell* const end = added + strip.rows; added < end; ++added, row += kStripBytes) {
    const Cell value = *added;
    for (int k = 0; k < kColumns; ++k) own[k][ReadBin<Bin>(row + offset[k])] += value;
  }
}

template <int kColumns = kGroupColumns>
void AddNarrowGroup(const Strip& strip, const Cell* added, const Shape::Entry* columns, Index count, Cell* cells) {
  if constexpr (kColumns > 1) {
    if (count < kColumns) return AddNarrowGroup<kColumns - 1>(strip, added, columns, count, cells);
  }
  bool adjacent = true;
  for (int k = 1; k < kColumns; ++k) adjacent &= columns[k].field == columns[0].field + 2 * k;
  (adjacent ? AddGroup<uint8_t, kColumns, true> : AddGroup<uint8_t, kColumns, false>)(strip, added, columns, cells);
}

inline void AddStrip(const Strip& strip, const Cell* added, const Shape& shape, Range columns, Cell* cells) {
  for (Index first = columns.begin, count = 1; first < columns.end; first += count) {
    count = 1;
    if (IsWide(shape[first].field)) {
      AddGroup<uint16_t, 1, true>(strip, added, &shape[first], cells);
      continue;
    }
    const Index left = columns.end - first, even = CeilDiv(left, CeilDiv(left, kGroupColumns));
    while (count < even && !IsWide(shape[first + count].field)) ++count;
    AddNarrowGroup(strip, added, &shape[first], count, cells);
  }
}

// Copies the strip that has the first of `columns`, and returns those that follow it there.
inline Range CopyStrip(const Rows& rows, const int32_t* list, const Shape& shape, Range columns, Strip& strip) {
  const auto copy = [&](auto bytes) {
    strip.offset = std::min<Index>(shape[columns.begin].field >> 1, rows.stride - bytes);
    const uint8_t* from = rows.bytes + strip.offset;
    for (Index i = 0, count = strip.rows, stride = rows.stride; i < count; ++i) {
      std::memcpy(&strip.bytes[i * kStripBytes], from + list[i] * stride, bytes);
    }
    const auto is_inside = [&](int32_t field) {
      return field >> 1 >= strip.offset && (field >> 1) + (field & 1) < strip.offset + bytes;
    };
    Range inside{columns.begin, columns.begin + 1};
    while (inside.end < columns.end && is_inside(shape[inside.end].field)) ++inside.end;
    return inside;
  };
  if (rows.stride < kStripBytes) return copy(std::integral_constant<Index, kLeastRowBytes>());
  return copy(std::integral_constant<Index, kStripBytes>());
}

// Sets these columns of a histogram to the sums over rows in `list`. It takes blocks of them from `next` on, which
// other threads may do too, so that a slow thread takes fewer.
inline void SumRows(const Rows& rows, Values values, const int32_t* list, std::atomic<Index>& next, Index end,
                    const Shape& shape, Range columns, Cell* histogram) {
  const Range cells = shape.Cells(columns);
  for (Index pair = 0; pair < values.pairs; ++pair) {
    std::fill_n(histogram + pair * shape.stride() + cells.begin, cells.size(), 0);
  }
  if (columns.size() == 0) return;
  Strip strip;
  const Scratch<Cell> added(values.pairs, kBlockRows);
  for (Index first = next.fetch_add(kBlockRows); first < end; first = next.fetch_add(kBlockRows)) {
    const Index count = strip.rows = std::min(kBlockRows, end - first);
    for (Index pair = 0; pair < values.pairs; ++pair) {
      const int32_t* own = values.data + 2 * pair * rows.count;
      for (Index i = 0; i < count; ++i) {
        const Index row = list[first + i];
        // The first strip's misses then overlap with these.
        __builtin_prefetch(rows.bytes + row * rows.stride + (shape[columns.begin].field >> 1));
        added[pair * kBlockRows + i] = Join(own[2 * row], own[2 * row + 1]);
      }
    }
    for (Range left = columns, inside; left.size() > 0; left.begin = inside.end) {
      inside = CopyStrip(rows, list + first, shape, left, strip);
      for (Index pair = 0; pair < values.pairs; ++pair) {
        AddStrip(strip, &added[pair * kBlockRows], shape, inside, histogram + pair * shape.stride());
      }
    }
  }
}

// Applies `operation(cell, other cell)` to these cells of every pair.
template <class Operation>
void Combine(Cell* histogram, const Cell* other, const Shape& shape, Index pairs, Range cells, Operation operation) {
  Vectorised([=, stride = shape.stride()](auto /*vector*/) {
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
      std::atomic<Index> next{listed.begin};
      SumRows(rows, values, list, next, listed.end, shape, columns.Part(slice, slices), histogram);
      finish(slice, columns.Part(slice, slices));
    });
  }
  const Index size = values.pairs * shape.stride(), across = std::max<Index>(slices / parts, 1);
  const Scratch<Cell> partial(parts - 1, size);
  std::vector<std::atomic<Index>> next(across);
  for (auto& each : next) each = listed.begin;
  team.Run(parts * across, [&](Index job) {
    const Index part = job / across;
    Cell* own = part == 0 ? histogram : &partial[(part - 1) * size];
    SumRows(rows, values, list, next[job % across], listed.end, shape, columns.Part(job % across, across), own);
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
