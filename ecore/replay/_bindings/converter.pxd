from ecore.replay._bindings cimport native

cdef int fill_options(native.Options& options, object config, object layout) except -1
cdef Py_ssize_t channel_index(dict channels, object name) except -1
