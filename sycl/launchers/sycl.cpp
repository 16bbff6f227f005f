// Starts SPIR-V kernels on any sycl::queue. Plain C++, built once for each libsycl major.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <sycl/sycl.hpp>
#include <unordered_map>

#include "../common/device.hpp"
#include "images.hpp"

namespace {
namespace ext = sycl::ext::oneapi::experimental;

// Sets the operand of the module's `OpExecutionMode kernel SubgroupSize n`.
void set_sub_group(std::string& image, uint32_t size) {
  constexpr uint32_t kHeaderWords = 5, kExecutionMode = 4 << 16 | 16, kSubgroupSize = 35;
  uint32_t words[4];
  for (size_t at = 4 * kHeaderWords; at + sizeof words <= image.size(); at += 4 * std::max(1u, words[0] >> 16)) {
    std::memcpy(words, &image[at], sizeof words);
    if (words[0] == kExecutionMode && words[2] == kSubgroupSize) std::memcpy(&image[at + 12], &size, 4);
  }
}

// An Intel GPU thread's registers are shared by its sub-group. The smallest one leaves each work-item 128, which the
// kernels are written for; left to itself, the compiler may take a wider one and spill. The CPU takes one vector.
uint32_t choose_sub_group(const sycl::device& device, uint32_t wanted) {
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  if (!wanted) wanted = device.is_gpu() && !sizes.empty() ? *std::min_element(sizes.begin(), sizes.end()) : 16;
  if (std::count(sizes.begin(), sizes.end(), wanted)) return wanted;
  throw std::runtime_error("the device offers no sub-groups of " + std::to_string(wanted) + " work-items");
}

// Serves every queue of one context and device.
class SyclLauncher final : public Launcher {
 public:
  SyclLauncher(const sycl::queue& queue, std::string images, std::string options, uint32_t sub_group)
      : context_(queue.get_context()),
        device_(queue.get_device()),
        images_(images),
        options_(options),
        sub_group_(sub_group) {}

  void launch(void* stream, const char* name, Grid grid, const Argument* arguments, int count) override {
    const sycl::kernel& kernel = find(name);
    const sycl::range<2> local(grid.height, grid.lanes), groups(1, grid.groups);
    static_cast<sycl::queue*>(stream)->submit([&](sycl::handler& handler) {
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

  void wait(void* stream) override { static_cast<sycl::queue*>(stream)->wait_and_throw(); }

 private:
  const sycl::kernel& find(const char* name) {
    const std::lock_guard lock(mutex_);
    auto found = kernels_.find(name);
    if (found == kernels_.end()) found = kernels_.emplace(name, build(name)).first;
    return found->second;
  }

  sycl::kernel build(const char* name) const {
    std::string image = read_image(images_, name, ".spv");
    set_sub_group(image, sub_group_);
    const auto* bytes = reinterpret_cast<const std::byte*>(image.data());
    try {
      auto source = ext::create_kernel_bundle_from_source(context_, ext::source_language::spirv,
                                                          std::vector<std::byte>(bytes, bytes + image.size()));
      return ext::build(source, {device_}, ext::properties{ext::build_options(options_)}).ext_oneapi_get_kernel(name);
    } catch (const sycl::exception& error) {  // its text holds the build log
      throw std::runtime_error("the driver of " + device_.get_info<sycl::info::device::name>() +
                               " could not build the kernel " + name +
                               ". Update the driver and reinstall xpu_ops; if that does not help, report this with "
                               "the output of `xpu-ops info`. Build log:\n" +
                               error.what());
    }
  }

  const sycl::context context_;
  const sycl::device device_;
  const std::string images_, options_;
  const uint32_t sub_group_;
  std::mutex mutex_;
  std::unordered_map<const char*, sycl::kernel> kernels_;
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
    out->launcher = new SyclLauncher(*queue, images, is_level_zero ? level_zero_options : "", out->sub_group);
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
