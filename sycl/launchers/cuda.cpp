// Starts the same kernels, compiled by DPC++ to PTX, on a CUDA stream. It needs the driver alone.
#include <dlfcn.h>

#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "../common/device.hpp"
#include "images.hpp"

namespace {

// Values from the driver API's cuda.h.
enum Attribute {
  kMaxBlockThreads = 1,
  kWarpSize = 10,
  kProcessors = 16,
  kCapabilityMajor = 75,
  kProcessorRegisters = 82
};
enum JitOption { kMaxRegisters = 0, kErrorLog = 5, kErrorLogSize = 6 };
constexpr unsigned kPortableAndMapped = 3;
constexpr int kRelaxedCapture = 2, kRegistersPerItem = 128, kMaxArguments = 16;

// A function of the driver, found by name. A call throws unless it succeeds.
class Driver {
 public:
  explicit Driver(const char* name) : name_(name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    address_ = library ? dlsym(library, name) : nullptr;
    if (!address_) throw std::runtime_error(std::string("libcuda.so.1 has no ") + name + ". Update NVIDIA's driver.");
  }

  template <class... Args> int attempt(Args... args) const {
    return reinterpret_cast<int (*)(Args...)>(address_)(args...);
  }

  template <class... Args> void operator()(Args... args) const {
    if (const int status = attempt(args...)) {
      const char* text = "unknown error";
      Driver("cuGetErrorString").attempt(status, &text);
      throw std::runtime_error(std::string(name_) + " failed: " + (text ? text : "unknown error"));
    }
  }

 private:
  const char* name_;
  void* address_;
};

// Makes a context current, for a tensor that is not on the thread's current device.
class ContextScope {
 public:
  explicit ContextScope(void* context) {
    static const Driver get_current("cuCtxGetCurrent"), push("cuCtxPushCurrent_v2");
    void* current;
    get_current(&current);
    if ((pushed_ = current != context)) push(context);
  }
  ~ContextScope() {
    static const Driver pop("cuCtxPopCurrent_v2");
    void* popped;
    if (pushed_) pop.attempt(&popped);
  }

 private:
  bool pushed_;
};

// Lets a first call set itself up while a graph is being captured.
class SetupScope {
 public:
  SetupScope() { exchange_(&mode_); }
  ~SetupScope() { exchange_.attempt(&mode_); }

 private:
  const Driver exchange_{"cuThreadExchangeStreamCaptureMode"};
  int mode_ = kRelaxedCapture;
};

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(void* context, std::string images) : context_(context), images_(images) {}

  void launch(void* stream, const char* name, Grid grid, const Argument* arguments, int count) override {
    static const Driver launch_kernel("cuLaunchKernel");
    const ContextScope scope(context_);
    const void* values[kMaxArguments];
    if (count > kMaxArguments) throw std::logic_error("too many kernel arguments");
    for (int i = 0; i < count; ++i) values[i] = arguments[i].bytes;
    launch_kernel(find(name), grid.groups, 1u, 1u, grid.lanes, grid.height, 1u, 0u, stream, values, nullptr);
  }

  void wait(void* stream) override {
    const ContextScope scope(context_);
    Driver("cuStreamSynchronize")(stream);
  }

 private:
  void* find(const char* name) {
    const std::lock_guard lock(mutex_);
    void*& kernel = kernels_[name];
    return kernel ? kernel : kernel = build(name);
  }

  void* build(const char* name) const {
    const SetupScope scope;
    const std::string image = read_image(images_, name, ".ptx");
    char log[4096] = "";
    JitOption options[] = {kMaxRegisters, kErrorLog, kErrorLogSize};
    uintptr_t values[] = {kRegistersPerItem, reinterpret_cast<uintptr_t>(log), sizeof log};
    void *module, *kernel;
    try {
      Driver("cuModuleLoadDataEx")(&module, image.c_str(), 3u, options, values);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(std::string("NVIDIA's driver could not build the kernel ") + name +
                               ". It must support CUDA 12.0 or later. " + error.what() + "\n" + log);
    }
    Driver("cuModuleGetFunction")(&kernel, module, name);
    return kernel;
  }

  void* const context_;
  const std::string images_;
  std::mutex mutex_;
  std::unordered_map<const char*, void*> kernels_;
};
}  // namespace

XPU_OPS_API const char* xpu_ops_open(Device* out, int index, const char* images) {
  return error_of([&] {
    int device, version;
    void* context;
    Driver("cuInit")(0u);
    Driver("cuDeviceGet")(&device, index);
    Driver("cuDeviceGetName")(out->name, int(sizeof out->name), device);
    const auto attribute = [&](Attribute which) {
      int value;
      Driver("cuDeviceGetAttribute")(&value, which, device);
      return value;
    };
    if (attribute(kCapabilityMajor) < 8) {
      throw std::runtime_error(std::string("expected an NVIDIA GPU of compute capability 8.0 or later, got ") +
                               out->name);
    }
    Driver("cuDevicePrimaryCtxRetain")(&context, device);  // the one that torch uses
    const ContextScope context_scope(context);
    const SetupScope setup_scope;
    Driver("cuMemHostAlloc")(&out->fault, sizeof(Fault), kPortableAndMapped);
    *out->fault = {};
    out->launcher = new CudaLauncher(context, images);
    out->max_group = attribute(kMaxBlockThreads);
    out->resident_items = attribute(kProcessors) * (attribute(kProcessorRegisters) / kRegistersPerItem);
    out->sub_group = attribute(kWarpSize);
    out->is_gpu = out->has_fp64 = true;
    Driver("cuDriverGetVersion")(&version);
    std::snprintf(out->driver, sizeof out->driver, "CUDA %d.%d", version / 1000, version % 1000 / 10);
  });
}
