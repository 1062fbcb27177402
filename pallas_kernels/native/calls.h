// What every call from XLA needs: its threads, checks of its arrays, and exceptions turned into errors.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "sparse_rows.h"
#include "xla/ffi/api/ffi.h"

namespace hessboost {

namespace ffi = xla::ffi;

// XLA checks the type and the rank of each of these.
template <size_t kRank>
using Ints = ffi::Buffer<ffi::S32, kRank>;
template <size_t kRank>
using Floats = ffi::Buffer<ffi::F32, kRank>;
template <size_t kRank>
using Flags = ffi::Buffer<ffi::PRED, kRank>;
using Bytes = ffi::Buffer<ffi::U8, 2>;
template <class Buffer>
using Out = ffi::Result<Buffer>;

inline void Check(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <class Buffer>
Index Size(const Buffer& buffer, size_t axis) {
  return buffer.dimensions()[axis];
}

template <class Buffer>
void CheckShape(const char* name, const Buffer& buffer, const std::vector<Index>& shape) {
  const auto given = buffer.dimensions();
  if (std::equal(shape.begin(), shape.end(), given.begin(), given.end())) return;
  std::string wanted;
  for (const Index size : shape) wanted += (wanted.empty() ? "" : ", ") + std::to_string(size);
  throw std::invalid_argument(std::string(name) + " must have shape [" + wanted + "]");
}

// The entries at one place of the first axis.
template <class Buffer>
auto* At(const Buffer& buffer, Index place) {
  return buffer.typed_data() + place * static_cast<Index>(buffer.element_count() / std::max<Index>(Size(buffer, 0), 1));
}

// For a result that updates an argument. XLA gives the two the same memory if the call asks for that.
template <class Buffer>
void StartFrom(const char* name, const Buffer& argument, Out<Buffer>& result) {
  const auto shape = argument.dimensions();
  CheckShape(name, *result, {shape.begin(), shape.end()});
  if (result->typed_data() == argument.typed_data()) return;
  std::copy_n(argument.typed_data(), argument.element_count(), result->typed_data());
}

inline Rows ReadRows(const Ints<2>& words) {
  Check(Size(words, 0) <= kBeyondKey, "there are too many rows");
  return {reinterpret_cast<const uint8_t*>(words.typed_data()), Size(words, 0), 4 * Size(words, 1)};
}

inline Rows ReadRows(const Ints<2>& words, const Bytes& columns) {
  Rows rows = ReadRows(words);
  if (columns.element_count() == 0) return rows;
  Check(Size(columns, 0) == rows.stride && Size(columns, 1) >= rows.count, "columns must be words, transposed");
  rows.by_column = columns.typed_data();
  rows.column_stride = Size(columns, 1);
  return rows;
}

// The arguments that `sparse_rows.as_arguments` gives after the packed words.
#define HESSBOOST_SPARSE_ROWS Ints<1> row_starts, Ints<1> cells, Ints<2> by_feature, Ints<2> entries

inline SparseRows ReadSparseRows(Index rows, Index features, HESSBOOST_SPARSE_ROWS) {
  if (row_starts.element_count() == 0) return {};
  CheckShape("row_starts", row_starts, {rows + 1});
  CheckShape("the sparse features", by_feature, {features + 1, 3});
  CheckShape("entries", entries, {Size(cells, 0), 2});
  return {row_starts.typed_data(),
          cells.typed_data(),
          reinterpret_cast<const SparseRows::Feature*>(by_feature.typed_data()),
          reinterpret_cast<const SparseRows::Entry*>(entries.typed_data()),
          rows,
          Size(cells, 0)};
}

inline std::atomic<int> most_threads{1};

#ifdef __SANITIZE_THREAD__
// ThreadSanitizer cannot see how XLA orders its calls and its pool's tasks, so here it gets an order that it can see.
inline std::atomic<Index> calls{0};
inline void NoteOrder() { ++calls; }
inline void Schedule(ffi::ThreadPool& /*pool*/, std::function<void()> task) { std::thread(std::move(task)).detach(); }
#else
inline void NoteOrder() {}
inline void Schedule(ffi::ThreadPool& pool, std::function<void()> task) { pool.Schedule(std::move(task)); }
#endif

template <class Parameter>
struct Kind {};

template <class Binding, class Function>
auto* Bind(Binding&& binding, const Function& function) {
  return binding.To(function).release();
}
template <class Binding, class Function, class Buffer, class... Rest>
auto* Bind(Binding&& binding, const Function& function, Kind<Out<Buffer>> /*result*/, Rest... rest) {
  return Bind(std::forward<Binding>(binding).template Ret<Buffer>(), function, rest...);
}
template <class Binding, class Function, ffi::DataType kType, size_t kRank, class... Rest>
auto* Bind(Binding&& binding, const Function& function, Kind<ffi::Buffer<kType, kRank>> /*argument*/, Rest... rest) {
  return Bind(std::forward<Binding>(binding).template Arg<ffi::Buffer<kType, kRank>>(), function, rest...);
}

// The XLA handler of `function(team, arguments..., results...)`.
template <class... Parameters>
auto* MakeHandler(void (*function)(Team&, Parameters...)) {
  const auto guarded = [function](ffi::ThreadPool pool, Parameters... parameters) {
    try {
      const auto borrow = [&pool](std::function<void()> task) { Schedule(pool, std::move(task)); };
      Team team(borrow, std::min(static_cast<int>(pool.num_threads()), most_threads.load()));
      NoteOrder();
      function(team, parameters...);
      NoteOrder();
      return ffi::Error::Success();
    } catch (const std::bad_alloc&) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, "The cpu backend ran out of memory.");
    } catch (const std::exception& error) {
      return ffi::Error::InvalidArgument(std::string("The cpu backend was called wrongly: ") + error.what() + ".");
    }
  };
  return Bind(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(), guarded, Kind<Parameters>()...);
}

}  // namespace hessboost

#define HESSBOOST_EXPORT extern "C" __attribute__((visibility("default")))

#define HESSBOOST_CALL(name, function)                             \
  HESSBOOST_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    static auto* const handler = hessboost::MakeHandler(function); \
    return handler->Call(frame);                                   \
  }
