// The Python module: one function for each entry point, called as function(device, stream, arguments...).
// It uses the limited API and links no torch, so one build serves every torch and Python.
#include "tensors.hpp"  // first, for Python.h
//
#include <sys/mman.h>

#include "../common/entry.hpp"
#include "../common/indices.hpp"
#include "openmp.hpp"

namespace {

const TensorReader* reader;  // never freed: Python may be gone before our destructors run

// One call of an entry point. It keeps the tensors that it makes until the kernels are queued: from there torch's
// allocator, which reuses memory in stream order, takes over.
class Call final : public Queue {
 public:
  Call(const Device& device, void* stream, PyObject* first)
      : Queue(device, stream, device.blocks ? &own_fault_ : device.fault), first_(first) {}

  Value convert(PyObject* object) {
    if (object == Py_None) return Tensor{};
    if (PyLong_Check(object)) {
      const int64_t value = PyLong_AsLongLong(object);
      if (value == -1 && PyErr_Occurred()) throw PythonError{};
      return value;
    }
    if (PyUnicode_Check(object)) return std::string_view(PyUnicode_AsUTF8AndSize(object, nullptr));
    if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
    return describe(object);
  }

  void run(const Entry& entry, const Value* values) {
    raise_if_reported(*fault, /*is_late=*/true);
    thread_ = PyEval_SaveThread();
    std::exception_ptr error;
    const auto attempt = [&](auto step) {
      try {
        step();
      } catch (...) {
        if (!error) error = std::current_exception();
      }
    };
    attempt([&] { entry.call(*this, values); });
    // After an error too: queued kernels use our memory.
    if (device.blocks) attempt([&] { device.launcher->wait(stream); });
    PyEval_RestoreThread(thread_);
    if (error) std::rethrow_exception(error);
    if (device.blocks) raise_if_reported(*fault, /*is_late=*/false);
  }

  void start(const char* kernel, Grid grid, const Argument* arguments, int count) override {
    constexpr int64_t kWorthSharing = 32768;  // elements: torch's own threshold for its threads
    const auto run_groups = [&](uint32_t first, uint32_t groups) {
      device.launcher->launch(stream, kernel, {groups, grid.height, grid.lanes, first}, arguments, count);
    };
    if (device.is_inline && elements_ > kWorthSharing) return share_among_threads(grid.groups, run_groups);
    run_groups(0, grid.groups);
  }

  // On the CPU device, faulting fresh memory in 4 KB at a time takes longer than the kernel does. So, as NumPy does,
  // ask for huge pages.
  void prepare(void* memory, int64_t bytes) const override {
    constexpr uintptr_t kHugePage = 2 << 20;
    if (!device.blocks || bytes < int64_t(2 * kHugePage)) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(memory), first = (start + kHugePage - 1) & -kHugePage;
    madvise(reinterpret_cast<void*>(first), ((start + bytes) & -kHugePage) - first, MADV_HUGEPAGE);
  }

 private:
  void* allocate(int64_t bytes) override {
    PyEval_RestoreThread(thread_);
    const std::shared_ptr<void> unlock(nullptr, [this](void*) { thread_ = PyEval_SaveThread(); });
    const Object method = own(PyObject_GetAttrString(first_, "new_empty"));
    const Object size = own(Py_BuildValue("(L)", static_cast<long long>(bytes)));
    const Object options = own(Py_BuildValue("{sO}", "dtype", reader->dtype(DType::UInt8)));
    return describe(keep(PyObject_Call(method.get(), size.get(), options.get()))).data;
  }

  PyObject* keep(PyObject* tensor) { return kept_.emplace_back(own(tensor)).get(); }

  // Establishes what tensor.hpp promises. Only inputs can need a copy for it: the ops allocate suitable outputs.
  Tensor describe(PyObject* object) {
    int64_t place;
    const Tensor tensor = reader->read(object, place);
    if (object == first_) place_ = place;
    if (place != place_) {
      throw std::invalid_argument("expected all tensors on " + attribute_text(first_, "device") + ", got one on " +
                                  attribute_text(object, "device"));
    }
    if (tensor.rank > Tensor::kMaxRank - !tensor.is_floating()) {
      return describe(keep(PyObject_CallMethod(object, "flatten", "ii", 0, -2)));
    }
    const bool is_empty = tensor.elements() == 0;
    if (tensor.is_floating() && !is_empty && tensor.size(-1) > 1 && tensor.stride(-1) != 1) {
      return describe(keep(PyObject_CallMethod(object, "contiguous", nullptr)));
    }
    if (!tensor.data && !is_empty) throw std::invalid_argument("expected a tensor with storage, got one without");
    elements_ = std::max(elements_, tensor.elements());
    return tensor;
  }

  PyObject* const first_;
  int64_t place_ = 0;
  int64_t elements_ = 0;  // of the largest tensor
  std::vector<Object> kept_;
  PyThreadState* thread_ = nullptr;
  Fault own_fault_{};  // a device that blocks shares the host's memory, and its errors belong to this call alone
};

// Runs `body` and turns what it throws into a Python exception.
template <class Body> PyObject* guarded(const char* op, Body body) {
  try {
    body();
    Py_RETURN_NONE;
  } catch (const PythonError&) {
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s: %s", op, error.what());
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s: %s", op, error.what());
  }
  return nullptr;
}

constexpr int kMaxArity = 20;

PyObject* call_entry(PyObject* number, PyObject* const* arguments, Py_ssize_t count) {
  const Entry& entry = entries()[PyLong_AsLong(number)];
  return guarded(entry.name, [&] {
    if (count != entry.arity + 2 || entry.arity > kMaxArity) throw std::logic_error("wrong number of arguments");
    Call call(*static_cast<Device*>(PyLong_AsVoidPtr(arguments[0])), PyLong_AsVoidPtr(arguments[1]), arguments[2]);
    Value values[kMaxArity];
    for (int i = 0; i < entry.arity; ++i) values[i] = call.convert(arguments[i + 2]);
    call.run(entry, values);
  });
}

PyObject* raise_fault(PyObject*, PyObject* device) {
  return guarded("check_errors",
                 [&] { raise_if_reported(*static_cast<Device*>(PyLong_AsVoidPtr(device))->fault, /*is_late=*/true); });
}

PyMethodDef methods[] = {{"raise_fault", raise_fault, METH_O, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
}  // namespace

PyMODINIT_FUNC PyInit_kernels() try {
  reader = new TensorReader(own(PyImport_ImportModule("torch")).get());
  Object module = own(PyModule_Create(&definition));
  for (size_t i = 0; i < entries().size(); ++i) {
    const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_entry));
    auto* method = new PyMethodDef{entries()[i].name, function, METH_FASTCALL, nullptr};  // lives as long as Python
    const Object callable = own(PyCFunction_New(method, own(PyLong_FromSize_t(i)).get()));
    if (PyModule_AddObjectRef(module.get(), method->ml_name, callable.get())) throw PythonError{};
  }
  return module.release();
} catch (const PythonError&) {
  return nullptr;
}
