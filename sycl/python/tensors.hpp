// Reads a torch.Tensor without linking torch.
#pragma once
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <algorithm>
#include <iterator>
#include <memory>

#include "../common/tensor.hpp"

struct PythonError {};  // the Python exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

inline Object own(PyObject* object) {
  if (!object) throw PythonError{};
  return Object(object);
}

inline std::string text_of(PyObject* object) {
  return PyUnicode_AsUTF8AndSize(own(PyObject_Str(object)).get(), nullptr);
}

inline std::string attribute_text(PyObject* object, const char* name) {
  return text_of(own(PyObject_GetAttrString(object, name)).get());
}

// The layouts of DLPack 1's DLTensor and DLPackExchangeAPI, as far as they are used.
namespace dlpack {
struct Type {
  uint8_t code, bits;
  uint16_t lanes;
};
constexpr Type kTypes[] = {{4, 16, 1}, {2, 16, 1}, {2, 32, 1}, {2, 64, 1},
                           {0, 32, 1}, {0, 64, 1}, {1, 8, 1}};  // by DType

struct View {
  char* data;
  int32_t device_type, device_index, rank;
  Type type;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct Api {
  uint32_t major, minor;
  void* unused[4];
  int (*view)(void* object, View* out);
};
}  // namespace dlpack

// Newer torch releases offer DLPack's C interface. With older ones it reads attributes, which is several times slower.
class TensorReader {
 public:
  explicit TensorReader(PyObject* torch) {
    for (size_t i = 0; i < std::size(dtypes_); ++i) dtypes_[i] = own(PyObject_GetAttrString(torch, kDTypeNames[i]));
    const Object type = own(PyObject_GetAttrString(torch, "Tensor"));
    const Object capsule(PyObject_GetAttrString(type.get(), "__dlpack_c_exchange_api__"));
    const auto* api =
        static_cast<const dlpack::Api*>(capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
    PyErr_Clear();
    if (api && api->major == 1) view_ = api->view;
  }

  PyObject* dtype(DType which) const { return dtypes_[int(which)].get(); }

  // `place` is equal for tensors on one device. If the rank is past kMaxRank, the later axes are left out.
  Tensor read(PyObject* object, int64_t& place) const {
    return view_ ? read_view(object, place) : read_attributes(object, place);
  }

  // Throws unless the storage holds all of the tensor. It can be freed or shrunk under a tensor, as FSDP does.
  void check_storage(PyObject* object, const Tensor& tensor) const {
    int64_t last = 0;  // element, from the tensor's first
    const auto reach = [&](int64_t size, int64_t stride) { return last += (size - 1) * stride, size > 0; };
    if (tensor.rank <= Tensor::kMaxRank) {
      for (int axis = 0; axis < tensor.rank; ++axis) {
        if (!reach(tensor.sizes[axis], tensor.strides[axis])) return;
      }
    } else {
      const Object sizes = own(PyObject_GetAttr(object, shape_.get())), strides = call(object, stride_);
      for (int axis = 0; axis < tensor.rank; ++axis) {
        if (!reach(item(sizes, axis), item(strides, axis))) return;
      }
    }
    const int64_t bytes = kDTypeBytes[int(tensor.dtype)];
    const int64_t offset = PyLong_AsLongLong(call(object, storage_offset_).get());
    // A lazy zero, as autograd makes, has a storage of the full size at the null address.
    if (!tensor.data || reinterpret_cast<intptr_t>(tensor.data) == offset * bytes) {
      throw std::invalid_argument("expected a tensor with storage, got one without");
    }
    const int64_t needed = (offset + last + 1) * bytes;
    const int64_t held = PyLong_AsLongLong(call(call(object, untyped_storage_).get(), nbytes_).get());
    if (held >= needed) return;
    throw std::invalid_argument("expected a tensor with storage of at least " + std::to_string(needed) +
                                " bytes, got " + std::to_string(held) + ": it was freed or resized");
  }

 private:
  static Object call(PyObject* object, const Object& method) {
    return own(PyObject_CallMethodObjArgs(object, method.get(), nullptr));
  }
  static int64_t item(const Object& tuple, int index) { return PyLong_AsLongLong(PyTuple_GetItem(tuple.get(), index)); }

  static DType known(PyObject* object, size_t index) {
    if (index < std::size(kDTypeNames)) return DType(index);
    throw std::invalid_argument("there is no kernel for " + attribute_text(object, "dtype"));
  }

  Tensor read_view(PyObject* object, int64_t& place) const {
    dlpack::View view;
    if (view_(object, &view)) throw PythonError{};
    const auto same = [&](dlpack::Type type) { return type.code == view.type.code && type.bits == view.type.bits; };
    Tensor tensor;
    tensor.dtype =
        known(object, std::find_if(std::begin(dlpack::kTypes), std::end(dlpack::kTypes), same) - dlpack::kTypes);
    tensor.data = view.data + view.byte_offset;
    tensor.rank = view.rank;
    std::copy_n(view.sizes, std::min(view.rank, Tensor::kMaxRank), tensor.sizes);
    std::copy_n(view.strides, std::min(view.rank, Tensor::kMaxRank), tensor.strides);
    place = int64_t(view.device_type) << 32 | uint32_t(view.device_index);
    return tensor;
  }

  Tensor read_attributes(PyObject* object, int64_t& place) const {
    const Object dtype = own(PyObject_GetAttr(object, dtype_.get())),
                 sizes = own(PyObject_GetAttr(object, shape_.get()));
    const Object strides = call(object, stride_);
    Tensor tensor;
    tensor.dtype = known(object, std::find(std::begin(dtypes_), std::end(dtypes_), dtype) - dtypes_);
    tensor.data = PyLong_AsVoidPtr(call(object, data_ptr_).get());
    tensor.rank = PyTuple_Size(sizes.get());
    for (int axis = 0; axis < std::min(tensor.rank, Tensor::kMaxRank); ++axis) {
      tensor.sizes[axis] = item(sizes, axis);
      tensor.strides[axis] = item(strides, axis);
    }
    place = PyObject_Hash(own(PyObject_GetAttr(object, device_.get())).get());  // of its type and index, one to one
    return tensor;
  }

  static Object name(const char* text) { return own(PyUnicode_InternFromString(text)); }

  const Object data_ptr_ = name("data_ptr"), device_ = name("device"), dtype_ = name("dtype"), shape_ = name("shape"),
               stride_ = name("stride"), storage_offset_ = name("storage_offset"),
               untyped_storage_ = name("untyped_storage"), nbytes_ = name("nbytes");
  Object dtypes_[std::size(kDTypeNames)];
  int (*view_)(void*, dlpack::View*) = nullptr;
};
