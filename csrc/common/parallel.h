// Spreads independent tasks over threads, and lets the caller stop them.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace pcaug {

class Workers {
 public:
  // `interrupted` is asked a few times a second, only ever on the constructing thread.
  explicit Workers(int threads, std::function<bool()> interrupted = [] { return false; })
      : threads_(threads), interrupted_(std::move(interrupted)) {}

  // Long tasks call this now and then, and return early when it is true.
  bool stopping() {
    if (std::this_thread::get_id() == caller_ && !stopped_ && Clock::now() > next_poll_) {
      stopped_ = interrupted_();
      next_poll_ = Clock::now() + kPollInterval;
    }
    return stopped_;
  }

  int threads() const { return threads_; }
  bool stopped() const { return stopped_; }

  template <class Task> void run(int64_t count, const Task& task) {
    std::atomic<int64_t> next{0}, busy{0};
    std::atomic<bool> exhausted{false};
    on_threads(count > 1 ? threads_ : 1, [&] {
      ++busy;
      try {
        for (int64_t k; !exhausted && !stopping() && (k = next++) < count;) task(k);
      } catch (const std::bad_alloc&) {
        exhausted = true;
      }
      --busy;
      // The caller goes on listening for interrupts until the others finish.
      for (const auto idle = Clock::now(); std::this_thread::get_id() == caller_ && busy; stopping()) {
        if (Clock::now() - idle > kPollInterval) std::this_thread::sleep_for(kPollInterval / 50);
        else std::this_thread::yield();
      }
    });
    if (exhausted) throw std::bad_alloc();
  }

 private:
  // OpenMP lends torch's own threads, which would otherwise spin beside new ones.
  template <class Body> static void on_threads(int threads, const Body& body) {
    if (threads <= 1) return body();
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
    body();
#else
    std::vector<std::future<void>> helpers;
    while (--threads) helpers.push_back(std::async(std::launch::async, body));
    body();
#endif
  }

  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPollInterval{50};

  int threads_;
  std::function<bool()> interrupted_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
  std::atomic<bool> stopped_{false};
};

}  // namespace pcaug
