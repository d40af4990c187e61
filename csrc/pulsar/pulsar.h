// The sphere renderer's kernels. Every array is contiguous, and T is float or double.
//
// `prepare` decodes the cameras and gives each sphere a depth key, by which they are sorted; a sphere's
// place in that order is its rank. `render` keeps one bit for each rank in every column and every row of
// tiles, so a tile finds its spheres, nearest first, in the AND of two bit sets. There is no list that could
// overflow, and no size depends on the data. `backward` goes sphere by sphere, so it needs no atomic addition
// and repeats bit for bit.
#pragma once

#include "common/types.h"
#include "common/workspace.h"

namespace kp::pulsar {

template <class T>
using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

struct Options {
  bool orthographic, right_handed, rotate_first;
  double gamma, min_depth, max_depth, background_depth, allowed_difference;
};

// The part of a camera that has a gradient.
template <class T>
struct Frame {
  T eye[3];
  T axes[3][3];  // right, down, forward
  T lens;        // the focal length in pixels or, orthographic, pixels in a unit of length
};

// All that the kernels know of one camera. Exponents are to base 2.
template <class T>
struct View {
  Frame<T> frame;
  T origin_x, origin_y;  // the sensor coordinates of pixel (0, 0), in pixels
  T pixel;               // a pixel's side, in the units of Sphere::centre
  T bend;                // 1/4 in perspective, 0 orthographic
  T min_depth, max_depth;
  T slope;  // the exponent's growth for each unit of depth nearer
  T background_exponent;
  T stop_ratio;                // p / (1 - p)
  T handedness, rotate_first;  // 1 or -1; 1 or 0

  KP_INLINE bool orthographic() const { return bend == 0; }
};

inline constexpr int kViewSize = sizeof(View<float>) / sizeof(float);

template <class T>
struct Scene {
  int64_t batch, spheres;  // their product is below 2^31
  int width, height, channels, camera_size;
  const T *positions, *colours, *radii;
  const T* opacities;  // null for ones
  const T* cameras;
  const View<T>* views;

  KP_INLINE int64_t pixel_at(int64_t image, int x, int y) const { return (image * height + y) * width + x; }
};

template <class T>
struct Prepared {
  View<T>* views;
  Key<T>* keys;  // ascending with nearest depth; spheres that are not visible come last
  T* status;     // room on the device for two numbers
};

struct Verdict {
  bool valid;             // every value is in range; in a CUDA graph, a device assertion checks that instead
  double shortest_focal;  // infinite if it is not known
};

// Up to this many comparisons, a GPU ranks the spheres by comparing every pair in one launch. That takes less
// time than the host needs for the 14 launches of torch's sort (about 90 us beside an H100).
inline constexpr int64_t kMaxPairsToCompare = 500'000'000;

template <class T>
struct Rendering {
  const T* background;  // null for ones
  const Key<T>* keys;
  const int64_t* order;  // the sphere of each rank; null leaves it to a GPU to compare the keys
  int max_hits;
  int tracked;  // hits for each pixel in `info`, which is null for 0
  bool count_hits;
  T* image;  // one channel of counts, with count_hits
  float* info;
  // For backward:
  T* sums;         // for each pixel, a shift and the inverse of the total weight after that shift
  int32_t* stops;  // for each pixel, one more than the rank of the last sphere blended
  int32_t* ranks;
};

template <class T>
struct Backward {
  const T *grad_image, *image, *sums;
  const int32_t *stops, *ranks;
  T *positions, *colours, *radii;
  T *opacities, *cameras;  // null if not wanted
};

template <class T>
Verdict prepare_cpu(const Scene<T>& scene, const Options& options, const Prepared<T>& out);
template <class T>
Verdict prepare_gpu(const Scene<T>& scene, const Options& options, const Prepared<T>& out, Stream stream);

template <class T>
void render_cpu(const Scene<T>& scene, const Rendering<T>& out, Workspace& workspace);
template <class T>
void render_gpu(const Scene<T>& scene, const Rendering<T>& out, Workspace& workspace, Stream stream);

template <class T>
void backward_cpu(const Scene<T>& scene, const Backward<T>& grads, Workspace& workspace);
template <class T>
void backward_gpu(const Scene<T>& scene, const Backward<T>& grads, Workspace& workspace, Stream stream);

}  // namespace kp::pulsar
