// How a kernel file offers its entry points to Python.
#pragma once
#include <array>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "device.hpp"
#include "tensor.hpp"

// Where a call's kernels go: to the device, or into a recording.
class Queue {
 public:
  const Device& device;
  Fault* const fault;

  virtual void start(const char* kernel, Grid grid, const Argument* arguments, int count) = 0;

  // Says that the kernels will write all of this memory.
  virtual void prepare(void* memory, int64_t bytes) const = 0;

  // Uninitialised device memory for the kernels of this call.
  template <class T> T* scratch(int64_t count) { return static_cast<T*>(allocate(count * sizeof(T))); }

 protected:
  Queue(const Device& device, Fault* fault) : device(device), fault(fault) {}
  ~Queue() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

using Value = std::variant<Tensor, int64_t, double, std::string_view>;

constexpr int kMaxValues = 96;  // in a call's arguments, once its records and lists are flattened

// Makes a struct a record: an argument whose fields the binding reads by name, from any Python object that has them.
// None leaves the fields at their defaults.
#define XPU_OPS_FIELDS(...)                                     \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

// A parameter of an entry point, or a field of one. Flattened, a record is 0 for None, or 1 and then its fields. A list
// is its length and then its items.
struct Parameter {
  enum Kind { kPlain, kOutput, kRecord, kList } kind = kPlain;
  std::vector<Parameter> parts;  // a record's fields, or as many items as a list may have
  std::string name;              // of a field
  void* key = nullptr;           // the binding's own form of the name
};

struct Entry {
  const char* name;
  std::vector<Parameter> parameters;
  void (*call)(Queue&, const Value*);
};

inline std::vector<Entry>& entries() {
  static std::vector<Entry> all;
  return all;
}

// How a parameter of type T is described, and read from the flattened arguments.
template <class T, class = void> struct Passed {
  static Parameter describe() { return {std::is_same_v<T, Output> ? Parameter::kOutput : Parameter::kPlain, {}, {}}; }

  static T read(Queue& queue, const Value*& next) {
    if constexpr (std::is_same_v<T, Output>) {
      const Tensor& tensor = std::get<Tensor>(*next++);
      queue.prepare(tensor.data, tensor.elements() * kDTypeBytes[int(tensor.dtype)]);
      return {tensor};
    } else {
      return std::get<std::conditional_t<std::is_integral_v<T>, int64_t, T>>(*next++);
    }
  }
};

template <class T> using PassedAs = Passed<std::decay_t<T>>;

template <class T> struct Passed<T, std::void_t<decltype(T::kFieldNames)>> {
  static Parameter describe() {
    Parameter record{Parameter::kRecord, {}, {}};
    std::apply([&](auto&... field) { record.parts = {PassedAs<decltype(field)>::describe()...}; }, T{}.fields());
    size_t field = 0;
    for (const char letter : T::kFieldNames) {
      if (letter == ',') ++field;
      if (letter != ',' && letter != ' ') record.parts[field].name += letter;
    }
    return record;
  }

  static T read(Queue& queue, const Value*& next) {
    T record{};
    if (std::get<int64_t>(*next++)) {
      std::apply([&](auto&... field) { ((field = PassedAs<decltype(field)>::read(queue, next)), ...); },
                 record.fields());
    }
    return record;
  }
};

// From a tuple of at most Count items. The rest keep their defaults.
template <class T, size_t Count> struct Passed<std::array<T, Count>> {
  static Parameter describe() { return {Parameter::kList, std::vector(Count, Passed<T>::describe()), {}}; }

  static std::array<T, Count> read(Queue& queue, const Value*& next) {
    std::array<T, Count> items{};
    for (int64_t i = 0, count = std::get<int64_t>(*next++); i < count; ++i) items[i] = Passed<T>::read(queue, next);
    return items;
  }
};

template <auto Function> struct Export;

template <class... Parameters, void (*Function)(Queue&, Parameters...)> struct Export<Function> {
  explicit Export(const char* name) {
    entries().push_back({name, {PassedAs<Parameters>::describe()...}, [](Queue& queue, const Value* next) {
                           // Braces evaluate in order.
                           std::apply([&](const auto&... arguments) { Function(queue, arguments...); },
                                      std::tuple{PassedAs<Parameters>::read(queue, next)...});
                         }});
  }
};

// Makes `void function(Queue&, ...)` callable by its name. It takes const Tensor&, const Output&, int64_t, bool,
// double, std::string_view, records and std::arrays, a tensor first. It throws std::invalid_argument for what it cannot
// take.
#define XPU_OPS_EXPORT(function) [[maybe_unused]] static const Export<function> function##_export(#function)

inline std::vector<std::pair<const char*, int64_t>>& constants() {
  static std::vector<std::pair<const char*, int64_t>> all;
  return all;
}

// Gives Python an integer that it needs too, as an attribute of the binding.
#define XPU_OPS_CONSTANT(name, value) \
  [[maybe_unused]] static const bool name##_constant = (constants().emplace_back(#name, value), true)
