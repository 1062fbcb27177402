// Binned rows, as pallas_kernels/packing.py lays them out.
#pragma once

#include "numbers.h"

namespace hessboost {

// A field is twice a column's byte offset, plus 1 if the column takes two bytes.
inline bool IsWide(int32_t field) { return (field & 1) != 0; }

template <class Bin>
Bin ReadBin(const uint8_t* place) {
  Bin bin;
  std::memcpy(&bin, place, sizeof bin);
  return bin;
}

struct Column {
  const uint8_t* first;
  Index stride;
  bool wide;

  const uint8_t* Place(Index row) const { return first + row * stride; }
  int32_t operator[](Index row) const { return wide ? ReadBin<uint16_t>(Place(row)) : *Place(row); }
};

constexpr Index kLeastRowBytes = 16;

struct Rows {
  const uint8_t* bytes;
  Index count, stride;
  // The same bytes by column, or null.
  const uint8_t* by_column = nullptr;
  Index column_stride = 0;

  bool Has(int32_t field) const {
    return stride >= kLeastRowBytes && field >= 0 && (field >> 1) + (field & 1) < stride;
  }

  Column operator[](int32_t field) const {
    if (by_column != nullptr && !IsWide(field)) return {by_column + (field >> 1) * column_stride, 1, false};
    return {bytes + (field >> 1), stride, IsWide(field)};
  }
};

}  // namespace hessboost
