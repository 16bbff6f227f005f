// Shares work among torch's OpenMP threads, without linking its OpenMP library.
#pragma once
#include <dlfcn.h>

#include <cstdint>
#include <exception>
#include <mutex>

// Calls `body(first, count)` for pieces that cover [0, total) once, and throws what a call threw. Thread n takes the
// n-th piece, as in torch's own ops, so that rows stay in the cache of the core that wrote them.
template <class Body> void share_among_threads(uint32_t total, Body body) {
  using Parallel = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  static const auto team_size = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_threads"));
  static const auto member_number = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  if (!parallel || total == 1) return body(0, total);

  std::exception_ptr error;
  std::mutex mutex;
  auto member = [&] {
    const uint64_t number = member_number(), size = team_size();
    const uint32_t first = total * number / size, end = total * (number + 1) / size;
    try {
      if (first < end) body(first, end - first);
    } catch (...) {
      const std::lock_guard lock(mutex);
      error = std::current_exception();
    }
  };
  // Always the whole team: for a smaller one, libgomp would end its spare threads.
  parallel([](void* data) { (*static_cast<decltype(member)*>(data))(); }, &member, 0, 0);
  if (error) std::rethrow_exception(error);
}
