#include <Python.h>
#include <c10/core/DeviceType.h>

#include <sstream>

// Calls into libc10 with a std::string, so a wrong torch or string ABI fails to load.
static PyObject* device_name(PyObject*, PyObject*) {
  std::ostringstream text;
  text << c10::DeviceTypeName(c10::DeviceType::CPU, true) << ':' << 0;
  return PyUnicode_FromString(text.str().c_str());
}

static PyMethodDef methods[] = {{"device_name", device_name, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
