// For CPU kernels: torch's thread pool and the choice of vector instructions at run time. No torch header.
#pragma once

#include "common/types.h"

// Compiles one function for AVX2, so that it may use intrinsics. Call it only if has_avx2().
#define KP_AVX2 __attribute__((target("avx2,fma,f16c,bmi,bmi2,popcnt")))

// Goes after a lambda's parameters, so that every compiler inlines it into the AVX2 copy of its caller.
#define KP_INLINE_LAMBDA __attribute__((always_inline))

namespace kp {

int thread_count();

// In [0, thread_count()) inside parallel_for.
int thread_index();

void parallel_for(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, const void*),
                  const void* context);

// Calls body(begin, end) on torch's threads, at most once on each, over equal shares of [0, count) that are
// at least `grain` long. An exception thrown by the body reaches the caller.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  parallel_for(
      count, grain,
      [](int64_t begin, int64_t end, const void* context) {
        (*static_cast<const Body*>(context))(begin, end);
      },
      &body);
}

// Calls body(task) for each task in [0, count). Threads take the next one when free, which suits uneven
// tasks.
template <class Body>
void parallel_tasks(int64_t count, const Body& body) {
  int64_t next = 0;
  parallel_for(lesser<int64_t>(count, thread_count()), 1, [&](int64_t, int64_t) {
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count;) body(task);
  });
}

// False on older processors, and where torch is told to avoid AVX2 (ATEN_CPU_CAPABILITY=default).
bool has_avx2();

namespace detail {

template <class Body>
KP_AVX2 __attribute__((flatten)) void run_avx2(const Body& body) {
  body.template operator()<32>();
}

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};

}  // namespace detail

// Compiles the body, with all that it inlines, for SSE2 and for AVX2, and runs the best one. kBytes is the
// width of a vector register. Use it inside parallel_for, not around it:
//   vectorized([&]<int kBytes>() KP_INLINE_LAMBDA { ... });
template <class Body>
void vectorized(const Body& body) {
  if (has_avx2()) return detail::run_avx2(body);
  body.template operator()<16>();
}

// N lanes of T, with the compiler's own arithmetic, comparisons, `?:` and subscripts.
template <class T, int N>
using Vec = typename detail::VectorOf<T, N>::type;

template <int N, class T>
KP_INLINE Vec<T, N> load_vec(const T* from) {
  Vec<T, N> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
KP_INLINE void store_vec(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace kp
