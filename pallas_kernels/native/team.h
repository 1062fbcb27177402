// The threads of one call.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "numbers.h"

namespace hessboost {

struct Range {
  Index begin = 0, end = 0;

  Index size() const { return end - begin; }
  // One of `parts` nearly equal pieces.
  Range Part(Index part, Index parts) const {
    return {begin + size() * part / parts, begin + size() * (part + 1) / parts};
  }
};

// The calling thread, and helpers borrowed from a pool. The caller takes jobs too and waits only for those that a
// helper has begun, so a busy pool or machine never holds it up for a thread that has yet to start.
class Team {
 public:
  using Borrow = std::function<void(std::function<void()>)>;

  Team() = default;
  Team(Borrow borrow, int size) : borrow_(std::move(borrow)), size_(std::max(size, 1)) { ++busy_; }
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    if (board_) board_->over = true;
    if (borrow_) --busy_;
  }

  Index size() const { return size_; }

  // The threads that `work` repays, if each needs `grain` of it.
  Index Parts(Index work, Index grain) const { return std::clamp<Index>(work / grain, 1, size_); }

  // Calls `job(0)` to `job(count - 1)` on up to `threads` threads, and rethrows what one of them throws.
  template <class Job>
  void Run(Index count, const Job& job, Index threads = kBeyondKey) {
    threads = std::min({threads, count, size_});
    if (threads > 1) return Share(count, std::cref(job), threads);
    for (Index number = 0; number < count; ++number) job(number);
  }

  // Calls `job(member, team)` for each member: one on each thread, or in turn with all threads, whichever keeps more
  // of them busy. One member alone could keep `useful` threads busy.
  template <class Job>
  void RunMembers(Index members, Index useful, const Job& job) {
    // Threads that share a member lose about a third of their time to waiting and to each other's caches.
    if (members < 2 || 3 * members < 2 * useful * CeilDiv(members, size_)) {
      for (Index member = 0; member < members; ++member) job(member, *this);
      return;
    }
    Run(members, [&](Index member) {
      Team alone;
      job(member, alone);
    });
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Waking a sleeping thread takes longer than most jobs do, so threads spin for this long first.
  static constexpr std::chrono::microseconds kPatience{100};

  // A helper may start after the team has ended, so it shares the ownership of this.
  struct Board {
    alignas(64) std::atomic<Index> waiting{0};
    std::atomic<bool> over{false};
    Index count = 0;
    const std::function<void(Index)>* job = nullptr;
    alignas(64) std::atomic<Index> done{0};
    std::atomic<Index> helpers{0};
    std::mutex guard;
    std::exception_ptr error;

    bool TakeJob() {
      Index left = waiting.load();
      while (left > 0 && !waiting.compare_exchange_weak(left, left - 1)) {
      }
      if (left <= 0) return false;
      try {
        (*job)(count - left);
      } catch (...) {
        const std::lock_guard lock(guard);
        error = std::current_exception();
      }
      ++done;
      return true;
    }

    void Help(Index most) {
      ++busy_;
      for (auto last = Clock::now(); !over && busy_ <= most && Clock::now() - last < kPatience; Pause()) {
        while (busy_ <= most && TakeJob()) last = Clock::now();
      }
      --busy_;
      --helpers;
    }
  };

  static void Pause() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  void Share(Index count, const std::function<void(Index)>& job, Index threads) {
    if (!board_) board_ = std::make_shared<Board>();
    Board& board = *board_;
    // Before the jobs are posted, as borrowing may throw.
    for (Index wanted = std::min(threads - 1 - board.helpers, size_ - busy_); wanted > 0; --wanted) {
      ++board.helpers;
      borrow_([shared = board_, most = size_] { shared->Help(most); });
    }
    board.job = &job;
    board.count = count;
    board.done = 0;
    board.waiting = count;
    while (board.TakeJob()) {
    }
    for (const auto since = Clock::now(); board.done < count; Pause()) {
      if (Clock::now() - since > kPatience) std::this_thread::yield();
    }
    if (board.error) std::rethrow_exception(std::exchange(board.error, nullptr));
  }

  // The callers and helpers of all teams. Calls that run at once share one limit, so helpers leave while it is passed.
  static inline std::atomic<Index> busy_{0};

  Borrow borrow_;
  Index size_ = 1;
  std::shared_ptr<Board> board_;
};

}  // namespace hessboost
