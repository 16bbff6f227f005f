// The seam between the kernels and the launcher that starts them. It knows neither SYCL, CUDA nor torch.
#pragma once
#include <cstdint>
#include <exception>
#include <string>

// No kernel is launched with a larger work-group.
constexpr uint32_t kMaxGroup = 512;

// `groups` work-groups of `height` x `lanes` work-items. Lanes vary fastest: SYCL's last index, and CUDA's x.
struct Grid {
  uint32_t groups, height, lanes;
  uint32_t first = 0;  // the number of the first group. Only an inline launcher takes another than 0.
};

struct Argument {
  const void* bytes;
  uint32_t size;
  bool is_pointer;
};

// Host memory in which a kernel reports an index that is out of range: see indices.hpp.
struct Fault {
  uint64_t index, limit;
};

class Launcher {
 public:
  virtual ~Launcher() = default;
  // `kernel` names both the entry point and its image file. Its address is its identity.
  virtual void launch(void* stream, const char* kernel, Grid grid, const Argument* arguments, int count) = 0;
  virtual void wait(void* stream) = 0;
};

// Filled by a launcher's xpu_ops_open. xpu_ops/runtime/devices.py mirrors the layout.
struct Device {
  Launcher* launcher;
  Fault* fault;
  uint32_t max_group;       // work-items in a work-group
  uint32_t resident_items;  // work-items that the device runs at once, if each takes 128 registers
  uint32_t sub_group;       // work-items in a sub-group; on SYCL the caller may choose it, or leave it 0
  bool is_gpu, has_fp64;
  bool blocks;     // a call returns only once its kernels have run
  bool is_inline;  // a launch runs on the calling thread; on SYCL the caller may ask for it, and may be refused
  char name[128], driver[64];
};

#define XPU_OPS_API extern "C" __attribute__((visibility("default")))

// Runs `body` for a C caller. Returns null, or an error message that lasts until the thread's next error.
template <class Body> const char* error_of(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    static thread_local std::string message;
    return (message = error.what()).c_str();
  }
}
