// With OpenMP the kernels share torch's threads. Without it, each thread that calls them has a pool of its own.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace {

using Job = std::function<void(int)>;

class Pool {
 public:
  // Calls job(0) to job(parts - 1), on this thread and on parts - 1 others.
  void run(int parts, const Job& job) {
    while (int(workers.size()) < parts - 1) {
      try {
        workers.push_back(std::make_unique<Worker>(workers.size() + 1));
      } catch (const std::system_error&) {
        break;  // the system allows no more threads
      }
    }
    const int helpers = std::min<int>(workers.size(), parts - 1);
    for (int i = 0; i < helpers; i++) workers[i]->post(&job);
    job(0);
    for (int part = helpers + 1; part < parts; part++) job(part);
    for (int i = 0; i < helpers; i++) workers[i]->finish();
  }

 private:
  class Worker {
   public:
    explicit Worker(int part) : thread([this, part] { serve(part); }) {}
    ~Worker() {
      change([&] { closed = true; });
      thread.join();
    }
    void post(const Job* next) {
      change([&] { job = next; });
    }
    void finish() {
      await([&] { return !job; });
    }

   private:
    void serve(int part) {
      while (true) {
        await([&] { return job || closed; });
        if (closed) return;
        (*job)(part);
        post(nullptr);
      }
    }
    template <class Change>
    void change(Change apply) {
      std::lock_guard<std::mutex> lock(mutex);
      apply();
      changed.notify_all();
    }
    // Kernels follow each other closely, so a thread stays awake for a moment before it sleeps.
    template <class Ready>
    void await(Ready ready) {
      for (int turn = 0; turn < 200; turn++) {
        if (ready()) return;
        std::this_thread::yield();
      }
      std::unique_lock<std::mutex> lock(mutex);
      changed.wait(lock, ready);
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<const Job*> job{nullptr};
    std::atomic<bool> closed{false};
    std::thread thread;  // last, so that it starts when the rest exists
  };

  std::vector<std::unique_ptr<Worker>> workers;
};

thread_local std::unique_ptr<Pool> pool;
std::atomic<bool> pool_is_forced{false};

#ifndef _WIN32
// A forked child has none of the workers, so it abandons their pool and starts another.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { (void)pool.release(); });
#endif

}  // namespace

void parallel_for(int64_t count, int threads, const Body& body) {
  if (count <= 0) return;
  const int parts = std::min<int64_t>(count, threads);
  if (parts <= 1) return body(0, count);
  const auto run = [&](int part) { body(count * part / parts, count * (part + 1) / parts); };
#ifdef _OPENMP
  if (!pool_is_forced) {
#pragma omp parallel for num_threads(threads) schedule(static)  // a team that changes size is slow to restart
    for (int part = 0; part < parts; part++) run(part);
    return;
  }
#endif
  if (!pool) pool = std::make_unique<Pool>();
  pool->run(parts, run);
}

void balanced_for(int64_t count, int64_t grain, int threads, const Body& body) {
  const int parts = std::min<int64_t>(count, threads);
  if (parts <= 1 || count < 2 * grain * parts) return parallel_for(count, threads, body);
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Run> runs(parts);
  for (int i = 0; i < parts; i++) runs[i].next = count * i / parts, runs[i].end = count * (i + 1) / parts;
  parallel_for(parts, threads, [&](int64_t own, int64_t) {
    for (int i = 0; i < parts; i++) {
      Run& run = runs[(own + i) % parts];
      for (int64_t first = run.next; first < run.end; first = run.next) {
        const int64_t left = run.end - first, end = first + (left < 2 * grain ? left : left / 2);
        if (run.next.compare_exchange_strong(first, end)) body(first, end);
      }
    }
  });
}

// Makes a build with OpenMP take the route of one without.
extern "C" void force_pool(int forced) { pool_is_forced = forced; }
