#include <Python.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_c", NULL, -1, NULL};

PyMODINIT_FUNC PyInit__c(void) { return PyModule_Create(&definition); }
