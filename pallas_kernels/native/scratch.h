// Working memory that passes from call to call. Fresh pages cost more than a small tree does.
#pragma once

#include <sys/mman.h>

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
    size_t mapped;
    void operator()(void* memory) const {
      if (mapped > 0) {
        munmap(memory, mapped);
      } else {
        ::operator delete(memory, kLine);
      }
    }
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
    if (bytes >= kLeastKept) {
      const std::lock_guard lock(guard_);
      if (Block found = Remove(blocks_, bytes); found.memory) {
        bytes_ -= found.bytes;
        return found;
      }
      if (Block found = Remove(offered_, bytes); found.memory) return found;
      if (bytes >= kLeastMapped) offered_.clear();
    }
    return {Allocate(bytes), bytes};
  }

  void Give(Block block) noexcept {
    if (!block.memory || block.bytes < kLeastKept || block.bytes > kMostBytes) return;
    const std::lock_guard lock(guard_);
    try {
      bytes_ += blocks_.emplace_back(std::move(block)).bytes;
      while (bytes_ > kMostBytes || blocks_.size() > kMostBlocks) {
        Block oldest = std::move(blocks_.front());
        blocks_.pop_front();
        bytes_ -= oldest.bytes;
        if (oldest.bytes >= kLeastMapped && madvise(oldest.memory.get(), oldest.bytes, MADV_FREE) == 0) {
          offered_.push_back(std::move(oldest));
        }
      }
    } catch (const std::bad_alloc&) {
      return;
    }
  }

 private:
  // The newest block of about this size, or an empty one.
  static Block Remove(std::deque<Block>& blocks, size_t bytes) {
    for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
      if (block->bytes < bytes || block->bytes / 2 > bytes) continue;
      Block found = std::move(*block);
      blocks.erase(std::next(block).base());
      return found;
    }
    return {};
  }

  // Large blocks come from the system. The allocator would keep the freed ones for the thread that made them, and so
  // hold a whole tree's histograms for each thread that has ever grown one.
  static std::unique_ptr<void, Free> Allocate(size_t bytes) {
    if (bytes < kLeastMapped) return {::operator new(bytes, kLine), Free{0}};
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return {memory, Free{bytes}};
  }

  static constexpr std::align_val_t kLine{64};
  static constexpr size_t kLeastMapped = size_t{4} << 20;
  // Every job takes a few smaller blocks, and threads that meet at the lock fall asleep. The allocator has no such
  // lock.
  static constexpr size_t kLeastKept = size_t{32} << 10;
  static constexpr size_t kMostBytes = size_t{256} << 20;
  static constexpr size_t kMostBlocks = 4096;

  std::mutex guard_;
  std::deque<Block> blocks_;
  size_t bytes_ = 0;
  // Large blocks beyond the limit. The system takes their pages when it needs them; until then they need no faults.
  std::deque<Block> offered_;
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
