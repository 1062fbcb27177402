// The library's arithmetic, bit for bit, and the choice of vector instructions.
//
// compile_flags.txt forbids fast-math and fused multiply-adds, which round differently. It turns trapping off, which
// changes no result and lets loops with comparisons use vectors.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace hessboost {

using Index = int64_t;

constexpr int32_t kMissingKey = std::numeric_limits<int32_t>::min();
constexpr int32_t kBeyondKey = std::numeric_limits<int32_t>::max();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To, class From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr Index CeilDiv(Index size, Index step) { return (size + step - 1) / step; }

// As `flush`, `mul` and `div` of hessboost_jax/_numerics/floats.py, and `portable.add`.
inline float Flush(float x) { return std::fabs(x) < 0x1p-103F ? 0.0F : x; }
inline float Mul(float a, float b) { return Flush(a * b); }
inline float Div(float a, float b) { return Flush(Flush(a) / Flush(b)); }
inline float Add(float a, float b) { return Flush(Flush(a) + Flush(b)); }

inline float Clip(float x, float low, float high) {
  const float capped = x > high ? high : x;
  return x < low ? low : capped;
}

// `x`, or 0 where int32 cannot hold its whole part: C++ leaves that conversion undefined.
inline float WithinInt32(float x) { return std::fabs(x) < 0x1p31F ? x : 0.0F; }
inline int32_t Truncate(float x) { return static_cast<int32_t>(WithinInt32(x)); }

// As `draw` of hessboost_jax/_numerics/hashing.py.
inline uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352DU;
  x = (x ^ (x >> 15)) * 0x846CA68BU;
  return x ^ (x >> 16);
}
inline uint32_t Draw(uint32_t seed, uint32_t id) { return Mix(Mix(id + 0x9E3779B9U) ^ seed); }

// Two int32 in one word, so that one addition sums both. A negative first one borrows from the second.
using Cell = uint64_t;
inline Cell Join(int32_t first, int32_t second) { return static_cast<Cell>(first) + (static_cast<Cell>(second) << 32); }
inline int32_t First(Cell cell) { return static_cast<int32_t>(cell); }
inline int32_t Second(Cell cell) { return static_cast<int32_t>((cell + 0x80000000U) >> 32); }

// Tests lower this, to run the code of older processors.
inline std::atomic<int> most_lanes{16};

// The floats in a vector of this processor.
inline int Lanes() {
#ifdef __x86_64__
  static const bool has_512 =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  static const int lanes = has_512 ? 16 : (__builtin_cpu_supports("avx2") ? 8 : 4);
  return std::min(lanes, most_lanes.load(std::memory_order_relaxed));
#else
  return 4;
#endif
}

// The vector of int32 that each instruction set has.
template <int kLanes>
struct Vector {
  // An alias would lose the attribute in GCC.
  typedef int32_t Ints __attribute__((vector_size(4 * kLanes), may_alias));
  static constexpr Index kSize = kLanes;
};

#ifdef __x86_64__
template <class Loops>
__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq"), flatten)) void WithAvx512(Loops loops) {
  loops(Vector<16>());
}
template <class Loops>
__attribute__((target("avx2"), flatten)) void WithAvx2(Loops loops) {
  loops(Vector<8>());
}
#endif

// For a function that those loops call. Clang's `flatten` goes only one call deep.
#define HESSBOOST_INLINE __attribute__((always_inline)) inline

// Runs `loops(vector)`, which is inlined into one copy for each instruction set and vectorised there by the compiler.
// What it captures by value cannot overlap the arrays that it writes.
template <class Loops>
void Vectorised(Loops loops) {
#ifdef __x86_64__
  if (Lanes() == 16) return WithAvx512(loops);
  if (Lanes() == 8) return WithAvx2(loops);
#endif
  loops(Vector<4>());
}

}  // namespace hessboost
