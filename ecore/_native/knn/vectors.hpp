// Runs code that is written once, with the compiler's own vectors, at the SIMD level in force.
#pragma once

#include <cstddef>
#include <cstring>

#include "base/runtime.hpp"

// Marks a lambda for with_vectors(), which must be inlined to get that level's instructions.
#define ECORE_VECTORISED __attribute__((always_inline))

namespace ecore::knn {

template <size_t Bytes>
struct Vectors {
  template <class T>
  struct Of {
    typedef T Type __attribute__((vector_size(Bytes)));
  };
};

// The vector of T for the argument that with_vectors() passes.
template <class Level, class T>
using Vector = typename Level::template Of<T>::Type;

#ifdef ECORE_X86
template <class Body>
ECORE_TARGET_AVX512 void with_avx512(const Body& body) {
  body(Vectors<64>());
}

template <class Body>
ECORE_TARGET_AVX2 void with_avx2(const Body& body) {
  body(Vectors<32>());
}
#endif

template <class Body>
void with_vectors(const Body& body) {
#ifdef ECORE_X86
  if (simd_level() == Simd::avx512) return with_avx512(body);
  if (simd_level() == Simd::avx2) return with_avx2(body);
#endif
  body(Vectors<16>());
}

}  // namespace ecore::knn
