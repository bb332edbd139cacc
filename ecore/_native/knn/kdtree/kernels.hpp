// Chooses the kernels for the SIMD level in force. Every level reads the same stored codes.
#pragma once

#include "base/runtime.hpp"
#include "knn/kdtree/kernels_portable.hpp"

#if defined(ECORE_X86)
#include "knn/kdtree/kernels_avx2.hpp"
#include "knn/kdtree/kernels_avx512.hpp"
#elif defined(ECORE_NEON)
#include "knn/kdtree/kernels_neon.hpp"
#endif

namespace ecore::knn::kdtree {

inline const Kernels& kernels() {
#if defined(ECORE_X86)
  if (simd_level() == Simd::avx512) return avx512::kKernels;
  if (simd_level() == Simd::avx2) return avx2::kKernels;
#elif defined(ECORE_NEON)
  if (simd_level() == Simd::neon) return neon::kKernels;
#endif
  return portable::kKernels;
}

}  // namespace ecore::knn::kdtree
