from ecore.replay._bindings cimport native

cdef native.Options native_options(object config, object layout) except *
cdef Py_ssize_t channel_index(dict channels, object name) except -1
