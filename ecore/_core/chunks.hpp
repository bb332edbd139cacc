// The one loop for long calls: it gives up the GIL for each chunk, and hears Ctrl-C between them.
//
// It calls into Python, so it belongs with the bindings and not in _native.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstddef>

namespace ecore {

// Calls work(arguments..., begin, end) for the items below `count`, `chunk` of them at a time.
// `work` is a Cython function declared `except -1 nogil`. A `brief` call keeps the GIL, since
// taking it back could cost more than the work. Returns -1 if a Python exception was raised.
template <class Work, class... Arguments>
int run_in_chunks(size_t count, size_t chunk, bool brief, Work work, Arguments... arguments) {
  if (brief) return work(arguments..., 0, count);
  for (size_t begin = 0; begin < count; begin += chunk) {
    if (begin > 0 && PyErr_CheckSignals() < 0) return -1;
    PyThreadState* thread = PyEval_SaveThread();
    const int status = work(arguments..., begin, std::min(count, begin + chunk));
    PyEval_RestoreThread(thread);
    if (status < 0) return -1;
  }
  return 0;
}

}  // namespace ecore
