// Turns the core's C++ exceptions into Python's, for every binding.
//
// Cython's own translation would report a failed allocation as "std::bad_alloc" and no more.
#pragma once

#include <Python.h>

#include <cstring>
#include <new>
#include <stdexcept>

#include "base/memory_budget.hpp"
#include "base/scratch_file.hpp"

namespace ecore {

inline void raise_disk_error(const DiskError& error) {
  const bool is_full = error.code == ENOSPC || error.code == EDQUOT || error.code == EFBIG;
  const char* problem = is_full ? "the files in directory cannot grow. What was stored is safe. "
                                  "Free some space, or lower the capacity"
                                : "ecore cannot keep its scratch files in directory";
  PyObject* raised =
      PyObject_CallFunction(PyExc_OSError, "iNN", error.code,
                            PyUnicode_FromFormat("%s: %s", std::strerror(error.code), problem),
                            PyUnicode_DecodeFSDefault(error.folder.c_str()));
  if (!raised) return;
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(raised)), raised);
  Py_DECREF(raised);
}

inline void raise_current_exception() {
  if (PyErr_Occurred()) return;  // A callback failed, and the C++ exception only unwound the core.
  try {
    throw;
  } catch (const DiskError& error) {
    raise_disk_error(error);
  } catch (const OverMemoryLimit& error) {
    PyErr_Format(
        PyExc_MemoryError,
        "storing more would pass the container's memory limit of %lld MB, in %s. What was "
        "stored is safe. Raise the limit, lower the capacity, or give a buffer a directory",
        static_cast<long long>(error.limit / 1000000), error.file);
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
