// Turns the core's C++ exceptions into Python's, for every binding.
//
// Cython's own translation would report a failed allocation as "std::bad_alloc" and no more.
#pragma once

#include <Python.h>

#include <new>
#include <stdexcept>

namespace ecore {

inline void raise_current_exception() {
  if (PyErr_Occurred()) return;  // A callback failed, and the C++ exception only unwound the core.
  try {
    throw;
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError,
                    "the system refused ecore more memory or address space. What was stored is "
                    "safe. Free some memory, lift `ulimit -v` or strict overcommit, or lower the "
                    "capacity, for which addresses are reserved in full");
  } catch (const std::length_error& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace ecore

// Cython calls this after every `except +`, and leaves out its own version if it is defined.
#define __Pyx_CppExn2PyErr ecore::raise_current_exception
