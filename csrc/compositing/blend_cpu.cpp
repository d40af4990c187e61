// Slots are taken in flat batches, whatever pixels they belong to, so that vectors are full for any K.
#include <cmath>
#include <vector>

#include "common/cpu.h"
#include "compositing/blend.h"

namespace kp::compositing {
namespace {

constexpr int64_t kBatchSlots = 1024, kGrainSlots = 1 << 13;
constexpr int kGroup = 16;  // slots that are skipped together when all are empty

// Plain arithmetic, so that loops over it vectorise. It is within 2 ulp, and flushes results under 2^-126 to
// 0.
KP_INLINE float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first one exact
  const float series =
      1 +
      r * (1 + r * (1.f / 2 +
                    r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
  const float power = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return x > 88 ? INFINITY : x < -87 ? 0 : series * power;
}

KP_INLINE double exponential(double x) { return std::exp(x); }

template <class T>
KP_INLINE void find_odds(const int64_t* faces, const T* dists, T rate, int64_t count, T* __restrict odds) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T value = exponential(dists[i] * rate);
    odds[i] = static_cast<int32_t>(static_cast<uint64_t>(faces[i]) >> 32) < 0 ? 0 : value;
  }
}

template <class T>
KP_INLINE T through(const T* odds, int64_t slots) {
  constexpr int kLanes = 16 / sizeof(T);
  Vec<T, kLanes> lanes = Vec<T, kLanes>{} + 1;
  T product = 1;
  int64_t k = 0;
  for (; k + kLanes <= slots; k += kLanes) lanes *= 1 + load_vec<kLanes>(odds + k);
  for (; k < slots; ++k) product *= 1 + odds[k];
  for (int lane = 0; lane < kLanes; ++lane) product *= lanes[lane];
  return 1 / product;
}

// Calls body(first pixel, pixels, odds): exp(-dist / sigma) for each of their slots, and 0 for the empty
// ones.
template <class T, class Body>
void for_each_batch(const Fragments& fragments, const Body& body) {
  const int64_t slots = fragments.slots, batch = ceil_div(kBatchSlots, slots);
  const T rate = -1 / fragments.sigma;
  parallel_for(fragments.pixels, kGrainSlots / slots, [&](int64_t begin, int64_t end) {
    std::vector<T> buffer(batch * slots);
    vectorized([&]<int>() KP_INLINE_LAMBDA {
      for (int64_t pixel = begin; pixel < end; pixel += batch) {
        const int64_t pixels = lesser(batch, end - pixel);
        const int64_t* faces = fragments.faces + pixel * slots;
        const T* dists = static_cast<const T*>(fragments.dists) + pixel * slots;
        T* odds = buffer.data();
        int64_t i = 0;
        for (; i + kGroup <= pixels * slots; i += kGroup) {
          int64_t all_empty = -1;
          for (int j = 0; j < kGroup; ++j) all_empty &= faces[i + j];
          if (all_empty < 0) {
            for (int j = 0; j < kGroup; ++j) odds[i + j] = 0;
          } else {
            find_odds(faces + i, dists + i, rate, kGroup, odds + i);
          }
        }
        find_odds(faces + i, dists + i, rate, pixels * slots - i, odds + i);
        body(pixel, pixels, odds);
      }
    });
  });
}

}  // namespace

void blend_cpu(const Fragments& fragments, const void* rgb, int64_t rgb_stride, void* rgba) {
  const int64_t slots = fragments.slots;
  dispatch<float, double>(fragments.dtype, [&]<class T>() {
    for_each_batch<T>(fragments, [&](int64_t first, int64_t pixels, const T* odds) KP_INLINE_LAMBDA {
      for (int64_t pixel = first; pixel < first + pixels; ++pixel, odds += slots) {
        const T* colour = static_cast<const T*>(rgb) + pixel * rgb_stride;
        __builtin_prefetch(colour + 32 * rgb_stride);
        static_cast<Pack<T, 4>*>(rgba)[pixel] = {colour[0], colour[1], colour[2], 1 - through(odds, slots)};
      }
    });
  });
}

void blend_backward_cpu(const Fragments& fragments, const void* grad_rgba, void* grad_dists) {
  const int64_t slots = fragments.slots;
  dispatch<float, double>(fragments.dtype, [&]<class T>() {
    const T rate = -1 / fragments.sigma;
    for_each_batch<T>(fragments, [&](int64_t first, int64_t pixels, const T* odds) KP_INLINE_LAMBDA {
      for (int64_t pixel = first; pixel < first + pixels; ++pixel, odds += slots) {
        const T scale = static_cast<const T*>(grad_rgba)[4 * pixel + 3] * through(odds, slots) * rate;
        T* __restrict to = static_cast<T*>(grad_dists) + pixel * slots;
        for (int64_t k = 0; k < slots; ++k) {
          const T bounded = lesser(odds[k], T(1e30)), gradient = scale * (bounded / (1 + bounded));
          to[k] = odds[k] == 0 ? 0 : gradient;
        }
      }
    });
  });
}

}  // namespace kp::compositing
