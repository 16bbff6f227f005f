// Starts SPIR-V kernels on any sycl::queue. Plain C++, built once for each libsycl major.
#include <algorithm>
#include <cstdio>

#include "inline.hpp"
#include "launcher.hpp"
#include "spirv.hpp"

namespace {

// An Intel GPU thread's registers are shared by its sub-group. The smallest one leaves each work-item 128, which the
// kernels are written for; left to itself, the compiler may take a wider one and spill. The CPU takes one vector.
uint32_t choose_sub_group(const sycl::device& device, uint32_t wanted) {
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  if (!wanted) wanted = device.is_gpu() && !sizes.empty() ? *std::min_element(sizes.begin(), sizes.end()) : 16;
  if (std::count(sizes.begin(), sizes.end(), wanted)) return wanted;
  throw std::runtime_error("the device offers no sub-groups of " + std::to_string(wanted) + " work-items");
}

// With no event: nobody would use it, and beside an argument in host memory it can add a fence.
void submit(void* stream, const sycl::kernel& kernel, Grid grid, const Argument* arguments, int count) {
  const sycl::range<2> local(grid.height, grid.lanes), groups(1, grid.groups);
  ext::submit(*static_cast<sycl::queue*>(stream), [&](sycl::handler& handler) {
    for (int i = 0; i < count; ++i) {
      if (arguments[i].is_pointer) {
        handler.set_arg(i, *static_cast<void* const*>(arguments[i].bytes));
      } else {
        handler.set_arg(i, ext::raw_kernel_arg(arguments[i].bytes, arguments[i].size));
      }
    }
    handler.parallel_for(sycl::nd_range<2>(groups * local, local), kernel);
  });
}

// Plain submissions, never a SYCL graph: those are reported to gain nothing on an A770, and to crash on B-series.
class SyclSequence final : public Sequence {
 public:
  explicit SyclSequence(SpirvKernels& kernels) : kernels_(kernels) {}

  void splice(size_t at, size_t count, std::vector<Launch> launches) override {
    std::vector<Step> added;
    for (Launch& launch : launches) added.push_back({&kernels_.find(launch.kernel), std::move(launch)});
    splice_steps(steps_, at, count, std::move(added));
  }

  void replay(void* stream, bool) override {
    for (const auto& [kernel, launch] : steps_) {
      submit(stream, *kernel, launch.grid, launch.arguments.data(), launch.arguments.size());
    }
  }

 private:
  struct Step {
    const sycl::kernel* kernel;
    Launch launch;
  };

  SpirvKernels& kernels_;
  std::vector<Step> steps_;
};

// Serves every queue of one context and device.
class SyclLauncher final : public Launcher {
 public:
  explicit SyclLauncher(SpirvKernels& kernels) : kernels_(kernels) {}

  void launch(void* stream, const char* name, Grid grid, const Argument* arguments, int count) override {
    submit(stream, kernels_.find(name), grid, arguments, count);
  }

  void wait(void* stream) override { static_cast<sycl::queue*>(stream)->wait_and_throw(); }

  std::unique_ptr<Sequence> new_sequence() override { return std::make_unique<SyclSequence>(kernels_); }

 private:
  SpirvKernels& kernels_;
};

// An Intel GPU's compute unit is a vector engine, which runs 8 sub-groups at once.
constexpr uint32_t kSubGroupsPerUnit = 8;
}  // namespace

// What these two make is never freed: at exit the runtime may be gone before our destructors would run.

XPU_OPS_API const char* xpu_ops_open(Device* out, sycl::queue* queue, const char* images,
                                     const char* level_zero_options) {
  return error_of([&] {
    namespace info = sycl::info::device;
    const sycl::device device = queue->get_device();
    if (!queue->is_in_order()) throw std::runtime_error("expected an in-order SYCL queue, got an out-of-order one");
    out->sub_group = choose_sub_group(device, out->sub_group);
    out->fault = sycl::malloc_host<Fault>(1, *queue);
    if (!out->fault) throw std::runtime_error("the SYCL runtime could not allocate pinned host memory");
    *out->fault = {};
    const bool is_level_zero = queue->get_backend() == sycl::backend::ext_oneapi_level_zero;
    auto& kernels = *new SpirvKernels(*queue, images, is_level_zero ? level_zero_options : "", out->sub_group);
    out->is_inline = out->is_inline && InlineLauncher::suits(device);
    out->launcher = out->is_inline ? static_cast<Launcher*>(new InlineLauncher(kernels)) : new SyclLauncher(kernels);
    out->max_group = device.get_info<info::max_work_group_size>();
    out->resident_items = device.get_info<info::max_compute_units>() * kSubGroupsPerUnit * out->sub_group;
    out->is_gpu = device.is_gpu();
    out->has_fp64 = device.has(sycl::aspect::fp64);
    std::snprintf(out->name, sizeof out->name, "%s", device.get_info<info::name>().c_str());
    std::snprintf(out->driver, sizeof out->driver, "%s", device.get_info<info::driver_version>().c_str());
  });
}

XPU_OPS_API const char* xpu_ops_cpu_queue(sycl::queue** out) {
  return error_of([&] {
    const auto rethrow = [](sycl::exception_list errors) {
      for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
    };
    *out = new sycl::queue(sycl::cpu_selector_v, rethrow, sycl::property::queue::in_order());
  });
}

// Before the CPU device is opened.
XPU_OPS_API void xpu_ops_keep_binaries_in(const char* folder) { SavedBinary::folder = folder; }

// The runtime's aspect is a list of GPUs. It has Arrow Lake, for which Intel's compiler rejects the instruction, and in
// oneAPI 2025.3 it lacks the larger Battlemage chip.
XPU_OPS_API const char* xpu_ops_find_matrix_units(bool* out, sycl::queue* queue) {
  return error_of([&] {
    constexpr uint32_t kBattlemage = 0xe2;  // the high byte of each one's PCI id
    sycl::device device = queue->get_device();
    const bool is_listed = device.is_gpu() && device.has(sycl::aspect::ext_intel_matrix) &&
                           !device.ext_oneapi_architecture_is(ext::architecture::intel_gpu_arl_h);
    *out = is_listed || (device.is_gpu() && device.has(sycl::aspect::ext_intel_device_id) &&
                         device.get_info<sycl::ext::intel::info::device::device_id>() >> 8 == kBattlemage);
  });
}
