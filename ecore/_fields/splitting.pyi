# This module is called only from Cython.
