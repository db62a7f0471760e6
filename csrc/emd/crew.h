// Lets threads that have no pair of their own help with another's.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "common/parallel.h"

namespace pcaug::emd {

constexpr int kPatience = 1 << 14;  // idle turns before a thread offers its core to others

// The leader waits only for parts that a helper has begun, so absent helpers cost nothing.
class alignas(64) Crew {
 public:
  // Calls job(k) for each k below `parts`, on any threads. The job must not throw.
  void share(uint32_t parts, const std::function<void(int)>& job) {
    job_ = &job;
    finished_.store(0, std::memory_order_relaxed);
    unclaimed_.store(parts, std::memory_order_release);
    help();
    for (int spins = 0; finished_.load(std::memory_order_acquire) < parts; ++spins)
      if (spins > kPatience) std::this_thread::yield();
  }

  // Works until no part is unclaimed; false if none was.
  bool help() {
    uint32_t done = 0;
    for (uint32_t left = unclaimed_.load(std::memory_order_relaxed); left;) {
      // Claims shrink as the work runs out: each one is a trip between cores.
      const uint32_t taken = left / (threads_ + 1) + 1;
      if (!unclaimed_.compare_exchange_weak(left, left - taken, std::memory_order_acquire)) continue;
      left -= taken;
      for (uint32_t part = left; part < left + taken; ++part) (*job_)(part);
      done += taken;
    }
    if (done) finished_.fetch_add(done, std::memory_order_release);
    return done;
  }

 private:
  friend class Crews;
  uint32_t threads_ = 1;
  std::atomic<bool> led_{false};
  const std::function<void(int)>* job_ = nullptr;
  std::atomic<uint32_t> unclaimed_{0}, finished_{0};
};

// One crew for each thread that may lead a pair.
class Crews {
 public:
  explicit Crews(int threads) : crews_(threads) {
    for (Crew& crew : crews_) crew.threads_ = threads;
  }

  // Holds a crew for as long as it lives.
  class Lead {
   public:
    explicit Lead(Crews& all) {
      for (size_t k = 0; (crew_ = &all.crews_[k % all.crews_.size()])->led_.exchange(true);) ++k;
      all.begun_.fetch_add(1);
    }
    Lead(const Lead&) = delete;
    ~Lead() { crew_->led_ = false; }
    Crew& crew() const { return *crew_; }

   private:
    Crew* crew_;
  };

  // Helps until `pairs` leads have begun and ended.
  void help(int64_t pairs, Workers& workers) {
    for (int idle = 0;; ++idle) {
      bool more = begun_ < pairs;
      for (Crew& crew : crews_) {
        more |= crew.led_;
        if (crew.help()) idle = 0;
      }
      if (!more) return;
      // The caller's thread may be here, and must go on listening for interrupts.
      if (idle % 256 == 0 && workers.stopping()) return;
      if (idle > kPatience) std::this_thread::yield();
    }
  }

 private:
  std::vector<Crew> crews_;
  std::atomic<int64_t> begun_{0};
};

}  // namespace pcaug::emd
