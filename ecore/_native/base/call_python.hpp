// Lets native code call back into an interpreter that may be shutting down.
//
// CPython ends a daemon thread that asks for the GIL at exit, by unwinding its stack. That aborts
// the process if it passes through a C++ catch block, as every binding has. So such a thread stops
// here instead, and sleeps until the process is gone.
#pragma once

#include "base/platform.hpp"

namespace ecore {

// `call` must report its errors by its result, and throw no C++ exception.
template <class Call>
int call_python(Call call) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      if (!returned) sleep_for_ever();
    }
  } guard;
  const int result = call();
  guard.returned = true;
  return result;
}

}  // namespace ecore
