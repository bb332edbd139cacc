// What the CUDA kernels of FAISS's flat L2 search compute, in plain loops.
//
// Layout: a kernel is known by a part of its mangled name, and its arguments come as an array of
// pointers. Of equal distances, the highest row is chosen, since FAISS promises no order.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "machine.hpp"

namespace stand_in {

// The layout of faiss::gpu::Tensor.
template <class T, int kRank>
struct Tensor {
  T* data;
  int64_t strides[kRank];
  int64_t sizes[kRank];

  T& at(int64_t row, int64_t column = 0) const { return data[row * strides[0] + column]; }
};

using Vector = Tensor<float, 1>;
using Matrix = Tensor<float, 2>;
using Indices = Tensor<int64_t, 2>;

struct Arguments {
  void** pointers;

  template <class T>
  const T& get(int position) const {
    return *static_cast<const T*>(pointers[position]);
  }
};

// For each row of `scores`, writes the k least of candidate(row, column), a (distance, index).
template <class Candidate>
void select(const Matrix& scores, int k, const Matrix& distances, const Indices& indices,
            Candidate candidate) {
  using Pair = std::pair<float, int64_t>;
  const auto nearer = [](const Pair& a, const Pair& b) {
    return a.first != b.first ? a.first < b.first : a.second > b.second;
  };
  std::vector<Pair> heap;
  for (int64_t row = 0; row < scores.sizes[0]; ++row) {
    heap.assign(k, {FLT_MAX, -1});
    for (int64_t column = 0; column < scores.sizes[1]; ++column) {
      const Pair offered = candidate(row, column);
      if (!nearer(offered, heap.front())) continue;
      std::pop_heap(heap.begin(), heap.end(), nearer);
      heap.back() = offered;
      std::push_heap(heap.begin(), heap.end(), nearer);
    }
    std::sort_heap(heap.begin(), heap.end(), nearer);
    for (int i = 0; i < k; ++i) std::tie(distances.at(row, i), indices.at(row, i)) = heap[i];
  }
}

inline float dot(const float* a, const float* b, int64_t length) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < length; ++i) sum += a[i] * b[i];
  return sum;
}

// FAISS passes rows of float4 where it can, with sizes and strides counted in those.
inline void squared_norms(Arguments arguments, int floats_per_element) {
  const auto& rows = arguments.get<Matrix>(0);
  for (int64_t row = 0; row < rows.sizes[0]; ++row) {
    const float* values = rows.data + row * rows.strides[0] * floats_per_element;
    arguments.get<Vector>(1).at(row) = dot(values, values, rows.sizes[1] * floats_per_element);
  }
}

inline void select_with_key_norms(Arguments arguments, int k) {
  const auto& products = arguments.get<Matrix>(0);
  const auto& norms = arguments.get<Vector>(1);
  require_on_gpu(norms.data, products.sizes[1] * sizeof(float), "a key's norm");
  select(products, k, arguments.get<Matrix>(2), arguments.get<Indices>(3),
         [&](int64_t row, int64_t key) {
           return std::pair{products.at(row, key) + norms.at(key), key};
         });
}

inline void merge_tiles(Arguments arguments) {
  const auto& distances = arguments.get<Matrix>(0);
  const auto& indices = arguments.get<Indices>(1);
  select(
      distances, arguments.get<int>(6), arguments.get<Matrix>(2), arguments.get<Indices>(3),
      [&](int64_t row, int64_t i) { return std::pair{distances.at(row, i), indices.at(row, i)}; });
}

template <class T, class Change>
void change_each(const Tensor<T, 2>& matrix, Change change) {
  for (int64_t row = 0; row < matrix.sizes[0]; ++row) {
    for (int64_t i = 0; i < matrix.sizes[1]; ++i) change(matrix.at(row, i), row, i);
  }
}

inline void run_kernel(const std::string& name, Arguments arguments) {
  const auto is = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (is("l2NormRowMajor")) return squared_norms(arguments, is("float4") ? 4 : 1);
  if (is("l2SelectMinK")) return select_with_key_norms(arguments, arguments.get<int>(4));
  if (is("blockSelectPair")) return merge_tiles(arguments);
  if (is("sumAlongRows")) {
    return change_each(arguments.get<Matrix>(1), [&](float& distance, int64_t row, int64_t) {
      distance = std::max(distance + arguments.get<Vector>(0).at(row), 0.0f);
    });
  }
  if (is("incrementIndex")) {
    return change_each(arguments.get<Indices>(0), [&](int64_t& index, int64_t, int64_t place) {
      index += place / arguments.get<int>(1) * arguments.get<int64_t>(2);
    });
  }
  misuse("no kernel is written for " + name);
}

}  // namespace stand_in
