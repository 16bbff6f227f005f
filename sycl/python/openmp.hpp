// After each op, torch's OpenMP threads spin for milliseconds, on the cores that the SYCL CPU device's threads need.
#pragma once
#include <dlfcn.h>

#include <mutex>
#include <thread>

// Calls `body`, which must not throw, while the calling thread's OpenMP team sleeps on a mutex.
template <class Body> void with_openmp_asleep(Body body) {
  using Parallel = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (!parallel) return body();  // this torch has no OpenMP

  struct Region {
    Body& body;
    const std::thread::id caller = std::this_thread::get_id();
    std::mutex busy{};
  } region{body};
  const auto member = [](void* data) {
    Region& region = *static_cast<Region*>(data);
    if (std::this_thread::get_id() == region.caller) {
      region.body();
    } else {
      region.busy.lock();
    }
    region.busy.unlock();
  };
  region.busy.lock();
  parallel(member, &region, 0, 0);
}
