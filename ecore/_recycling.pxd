cimport numpy as cnp


cdef cnp.ndarray recycled_empty(cnp.dtype dtype, int ndim, cnp.npy_intp* dims)
