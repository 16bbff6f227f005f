// From a Python call's arguments to an entry point's, and from its exceptions to Python's.
#pragma once
#include "tensors.hpp"  // first, for Python.h
//
#include "../common/entry.hpp"

inline TensorReader* reader;  // never freed: Python may be gone before our destructors run

// Lets other Python threads run while it lives.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

  template <class Body> auto with_gil(Body body) {
    PyEval_RestoreThread(thread_);
    const std::shared_ptr<void> unlock(nullptr, [this](void*) { thread_ = PyEval_SaveThread(); });
    return body();
  }

 private:
  PyThreadState* thread_;
};

// Device memory from torch's allocator.
struct Scratch {
  Object tensor;
  void* data;
  int64_t bytes;
};

// One call's arguments. It keeps the copies that it makes.
class Arguments {
 public:
  union {
    Value values[kMaxValues];  // constructed as they are filled
  };
  int64_t elements = 0;  // of the largest tensor

  Arguments(const Entry& entry, PyObject* const* objects, Py_ssize_t count, bool may_copy) {
    const Py_ssize_t arity = entry.parameters.size();
    if (count != arity) {
      throw std::logic_error("expected " + std::to_string(arity) + " arguments, got " + std::to_string(count));
    }
    first_ = objects[0];
    for (int i = 0; i < arity; ++i) flatten(entry.parameters[i], objects[i], may_copy);
  }

  // On the device of the first argument.
  Scratch allocate(int64_t bytes) const {
    const Object method = own(PyObject_GetAttrString(first_, "new_empty"));
    const Object size = own(Py_BuildValue("(L)", static_cast<long long>(bytes)));
    const Object options = own(Py_BuildValue("{sO}", "dtype", reader->dtype(DType::UInt8)));
    Object tensor = own(PyObject_Call(method.get(), size.get(), options.get()));
    int64_t place;
    void* const data = reader->read(tensor.get(), place).data;
    return {std::move(tensor), data, bytes};
  }

 private:
  void flatten(const Parameter& parameter, PyObject* object, bool may_copy) {
    if (filled_ == kMaxValues) throw std::logic_error("the entry point has too many arguments");
    Value& value = *new (&values[filled_++]) Value;
    if (parameter.kind == Parameter::kRecord) {
      value = int64_t(object != Py_None);
      if (object == Py_None) return;
      for (const Parameter& field : parameter.parts) {
        flatten(field, keep(PyObject_GetAttr(object, static_cast<PyObject*>(field.key))), may_copy);
      }
    } else if (parameter.kind == Parameter::kList) {
      const Py_ssize_t count = PyTuple_Size(object), most = parameter.parts.size();
      if (count < 0) throw PythonError{};
      if (count > most) {
        throw std::invalid_argument("expected at most " + std::to_string(most) + " items, got " +
                                    std::to_string(count));
      }
      value = int64_t(count);
      for (Py_ssize_t i = 0; i < count; ++i) flatten(parameter.parts[i], PyTuple_GetItem(object, i), may_copy);
    } else {
      const bool is_output = parameter.kind == Parameter::kOutput;
      value = convert(object, is_output ? "an output" : may_copy ? nullptr : "a recorded tensor");
    }
  }

  // `pinned` names a tensor that may not be copied, or is null.
  Value convert(PyObject* object, const char* pinned) {
    if (object == Py_None) return Tensor{};
    if (PyLong_Check(object)) {
      const int64_t value = PyLong_AsLongLong(object);
      if (value == -1 && PyErr_Occurred()) throw PythonError{};
      return value;
    }
    if (PyUnicode_Check(object)) {
      const char* const text = PyUnicode_AsUTF8AndSize(object, nullptr);
      if (!text) throw PythonError{};
      return std::string_view(text);
    }
    if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
    return describe(object, pinned);
  }

  // Establishes what tensor.hpp promises.
  Tensor describe(PyObject* object, const char* pinned) {
    int64_t place;
    const Tensor tensor = reader->read(object, place);
    if (object == first_) place_ = place;
    if (place != place_) {
      throw std::invalid_argument("expected all tensors on " + attribute_text(first_, "device") + ", got one on " +
                                  attribute_text(object, "device"));
    }
    const auto refuse = [&](const char* layout) {
      const Object strides = own(PyObject_CallMethod(object, "stride", nullptr));
      throw std::invalid_argument(std::string("expected ") + pinned + layout + ", got one of shape " +
                                  attribute_text(object, "shape") + " with the strides " + text_of(strides.get()));
    };
    reader->check_storage(object, tensor);
    if (tensor.rank > Tensor::kMaxRank - !tensor.is_floating()) {
      const Tensor flat = describe(keep(PyObject_CallMethod(object, "flatten", "ii", 0, -2)), pinned);
      if (pinned && flat.data != tensor.data && flat.elements())
        refuse(" whose leading dimensions merge without a copy");
      return flat;
    }
    if (tensor.is_floating() && tensor.elements() && tensor.size(-1) > 1 && tensor.stride(-1) != 1) {
      if (pinned) refuse(" with a dense last dimension");
      return describe(keep(PyObject_CallMethod(object, "contiguous", nullptr)), pinned);
    }
    elements = std::max(elements, tensor.elements());
    return tensor;
  }

  PyObject* keep(PyObject* object) { return kept_.emplace_back(own(object)).get(); }

  PyObject* first_;
  int filled_ = 0;
  int64_t place_ = 0;
  std::vector<Object> kept_;
};

// Runs `body` and turns what it throws into a Python exception.
template <class Body> PyObject* guarded(const char* op, Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      Py_RETURN_NONE;
    } else {
      return body();
    }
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
