// Working memory that passes from call to call. Fresh pages cost more than a small tree does.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "numbers.h"

namespace hessboost {

// Blocks that calls have finished with, up to a limit.
class SpareBlocks {
 public:
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kLine); }
  };
  struct Block {
    std::unique_ptr<void, Free> memory;
    size_t bytes = 0;
  };

  // Never destroyed, as XLA's threads may outlive the program's statics.
  static SpareBlocks& Shared() {
    static auto* const shared = new SpareBlocks;
    return *shared;
  }

  Block Take(size_t bytes) {
    {
      const std::lock_guard lock(guard_);
      for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
        if (block->bytes < bytes || block->bytes / 2 > bytes) continue;
        Block found = std::move(*block);
        blocks_.erase(std::next(block).base());
        bytes_ -= found.bytes;
        return found;
      }
    }
    return {std::unique_ptr<void, Free>(::operator new(bytes, kLine)), bytes};
  }

  void Give(Block block) noexcept {
    if (!block.memory || block.bytes > kMostBytes) return;
    const std::lock_guard lock(guard_);
    try {
      bytes_ += blocks_.emplace_back(std::move(block)).bytes;
    } catch (const std::bad_alloc&) {
      return;
    }
    for (; bytes_ > kMostBytes || blocks_.size() > kMostBlocks; blocks_.pop_front()) bytes_ -= blocks_.front().bytes;
  }

 private:
  static constexpr std::align_val_t kLine{64};
  static constexpr size_t kMostBytes = size_t{256} << 20;
  static constexpr size_t kMostBlocks = 4096;

  std::mutex guard_;
  std::deque<Block> blocks_;
  size_t bytes_ = 0;
};

// An array of numbers that starts with any contents.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(Index count, Index times = 1) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, times, &bytes) || __builtin_mul_overflow(bytes, sizeof(T), &bytes)) {
      throw std::bad_alloc();
    }
    block_ = SpareBlocks::Shared().Take(bytes);
  }
  Scratch(Scratch&&) noexcept = default;
  Scratch& operator=(Scratch&& other) noexcept {
    SpareBlocks::Shared().Give(std::exchange(block_, std::move(other.block_)));
    return *this;
  }
  ~Scratch() { SpareBlocks::Shared().Give(std::move(block_)); }

  T* data() const { return static_cast<T*>(block_.memory.get()); }
  T& operator[](Index place) const { return data()[place]; }

 private:
  SpareBlocks::Block block_;
};

}  // namespace hessboost
