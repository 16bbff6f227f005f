// The Python module: one function for each entry point, called as function(device, stream, arguments...), and those of
// the recorder. A device is a Device's address. It uses the limited API and links no torch, so one build serves every
// torch and Python.
#include "device_type.hpp"
#include "recorder.hpp"

namespace {

using Objects = PyObject* const*;

const Device& device_at(PyObject* address) { return *static_cast<Device*>(PyLong_AsVoidPtr(address)); }

void expect_arguments(Py_ssize_t count, Py_ssize_t least) {
  if (count < least) throw std::logic_error("too few arguments");
}

PyObject* call_entry(PyObject* number, Objects objects, Py_ssize_t count) {
  const Entry& entry = entries()[PyLong_AsLong(number)];
  return guarded(entry.name, [&] {
    expect_arguments(count, 2);
    const Arguments arguments(entry, objects + 2, count - 2, /*may_copy=*/true);
    Call(device_at(objects[0]), PyLong_AsVoidPtr(objects[1]), arguments).run(entry);
  });
}

PyObject* raise_fault(PyObject*, PyObject* device) {
  return guarded("check_errors", [&] { raise_if_reported(*device_at(device).fault, /*is_late=*/true); });
}

void intern_names(std::vector<Parameter>& parameters) {
  for (Parameter& parameter : parameters) {
    parameter.key = own(PyUnicode_InternFromString(parameter.name.c_str())).release();
    intern_names(parameter.parts);
  }
}

// A recorder is a capsule.
constexpr const char* kRecorder = "xpu_ops.recorder";

Recorder& recorder_in(PyObject* capsule) {
  if (void* const recorder = PyCapsule_GetPointer(capsule, kRecorder)) return *static_cast<Recorder*>(recorder);
  throw PythonError{};
}

// new_recorder(device)
PyObject* new_recorder(PyObject*, PyObject* device) {
  return guarded("Recording", [&] {
    auto recorder = std::make_unique<Recorder>(device_at(device));
    Object capsule = own(PyCapsule_New(recorder.get(), kRecorder, [](PyObject* self) { delete &recorder_in(self); }));
    recorder.release();
    return capsule.release();
  });
}

// record(recorder, number, an entry point's function, arguments...)
PyObject* record(PyObject*, Objects objects, Py_ssize_t count) {
  if (count < 3 || !PyCFunction_Check(objects[2]) || !PyLong_Check(PyCFunction_GetSelf(objects[2]))) {
    return PyErr_Format(PyExc_TypeError, "record: expected an entry point");
  }
  const Entry& entry = entries()[PyLong_AsLong(PyCFunction_GetSelf(objects[2]))];
  return guarded(entry.name, [&] {
    const Arguments arguments(entry, objects + 3, count - 3, /*may_copy=*/false);
    recorder_in(objects[0]).record(PyLong_AsSize_t(objects[1]), entry, arguments);
  });
}

// replay(recorder, stream, as_graph)
PyObject* replay(PyObject*, Objects objects, Py_ssize_t count) {
  return guarded("replay", [&] {
    expect_arguments(count, 3);
    recorder_in(objects[0]).replay(PyLong_AsVoidPtr(objects[1]), objects[2] == Py_True);
  });
}

PyObject* recorded_launches(PyObject*, PyObject* recorder) {
  return guarded("Recording", [&] { return PyLong_FromSize_t(recorder_in(recorder).launches()); });
}

PyObject* recorded_scratch(PyObject*, PyObject* recorder) {
  return guarded("Recording", [&] { return recorder_in(recorder).scratch().release(); });
}

PyMethodDef fast_method(const char* name, PyObject* (*function)(PyObject*, Objects, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {{"raise_fault", raise_fault, METH_O, nullptr},
                         {"new_recorder", new_recorder, METH_O, nullptr},
                         fast_method("record", record),
                         fast_method("replay", replay),
                         {"recorded_launches", recorded_launches, METH_O, nullptr},
                         {"recorded_scratch", recorded_scratch, METH_O, nullptr},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
}  // namespace

PyMODINIT_FUNC PyInit_kernels() try {
  reader = new TensorReader(own(PyImport_ImportModule("torch")).get());
  Object module = own(PyModule_Create(&definition));
  const auto add = [&](const char* name, const Object& value) {
    if (PyObject_HasAttrString(module.get(), name)) {
      PyErr_Format(PyExc_ImportError, "xpu_ops was built with two things named %s", name);
      throw PythonError{};
    }
    if (PyModule_AddObjectRef(module.get(), name, value.get())) throw PythonError{};
  };
  add("Device", DeviceObject::new_type());
  for (const auto& [name, value] : constants()) add(name, own(PyLong_FromLongLong(value)));
  for (size_t i = 0; i < entries().size(); ++i) {
    intern_names(entries()[i].parameters);
    auto* method = new PyMethodDef(fast_method(entries()[i].name, call_entry));  // lives as long as Python
    add(method->ml_name, own(PyCFunction_New(method, own(PyLong_FromSize_t(i)).get())));
  }
  return module.release();
} catch (const PythonError&) {
  return nullptr;
}
