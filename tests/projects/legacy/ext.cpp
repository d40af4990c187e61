#include <Python.h>
#include <c10/util/Exception.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_ext", nullptr, -1, nullptr};

PyMODINIT_FUNC PyInit__ext() { return PyModule_Create(&definition); }
