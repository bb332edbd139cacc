cdef object tuple_parts(Py_ssize_t length, object value, str name)
cdef dict dict_parts(dict keys, tuple left_out, object value, bint partial, str name)
cdef object by_key(dict keys, tuple left_out, object value, bint partial, str name)
cdef list split(object tree, object value, str name, bint is_batch, bint partial)
