// From a row of cam_params to a View, and a View's gradient back to the row. One source for CPU and GPU.
#pragma once

#include "pulsar/arithmetic.h"
#include "pulsar/pulsar.h"

namespace kp::pulsar {

// A value with its derivative by one camera parameter: decoding a camera also differentiates it.
struct Dual {
  double value, slope;

  Dual() = default;
  KP_INLINE Dual(double value, double slope = 0) : value(value), slope(slope) {}
};

KP_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
KP_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
KP_INLINE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
KP_INLINE Dual inverse(Dual a) { return {1 / a.value, -a.slope / (a.value * a.value)}; }
KP_INLINE Dual sine(Dual a) { return {std::sin(a.value), a.slope * std::cos(a.value)}; }
KP_INLINE Dual root(Dual a) { return {std::sqrt(a.value), a.slope / (2 * std::sqrt(a.value))}; }
KP_INLINE Dual dot(const Dual* a, const Dual* b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

KP_INLINE void normalise(Dual* vector) {
  const Dual scale = inverse(root(dot(vector, vector)));
  for (int i = 0; i < 3; ++i) vector[i] = vector[i] * scale;
}

KP_INLINE void rotation_from_axis_angle(const Dual* v, Dual (&rotation)[3][3]) {
  const Dual squared = dot(v, v);
  Dual first = 1 - squared * (1. / 6),
       second = 0.5 - squared * (1. / 24);  // sin(a) / a and (1 - cos(a)) / a^2
  if (squared.value >= 1e-8) {
    const Dual angle = root(squared), half = sine(angle * 0.5) * inverse(angle);
    first = sine(angle) * inverse(angle);
    second = 2 * half * half;
  }
  for (int i = 0; i < 3; ++i) {
    const int j = (i + 1) % 3, k = (i + 2) % 3;
    rotation[i][i] = 1 - second * (v[j] * v[j] + v[k] * v[k]);
    rotation[i][j] = second * v[i] * v[j] - first * v[k];
    rotation[j][i] = second * v[i] * v[j] + first * v[k];
  }
}

KP_INLINE void rotation_from_two_rows(const Dual* rows, Dual (&rotation)[3][3]) {
  auto& [a, b, c] = rotation;
  for (int i = 0; i < 3; ++i) a[i] = rows[i];
  normalise(a);
  const Dual along = dot(a, rows + 3);
  for (int i = 0; i < 3; ++i) b[i] = rows[3 + i] - along * a[i];
  normalise(b);
  for (int i = 0; i < 3; ++i) c[i] = a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3];
}

// The sensor width follows the focal length, and the offsets follow that.
KP_INLINE int focal_index(int camera_size) { return camera_size <= 10 ? 6 : 9; }

template <class T>
KP_INLINE T focal_length(const Scene<T>& scene, int64_t image) {
  return scene.cameras[image * scene.camera_size + focal_index(scene.camera_size)];
}

// The slopes are derivatives by parameter `varied`. Of the view, only the three conventions are read.
template <class T>
KP_INLINE Frame<Dual> decode_frame(const Scene<T>& scene, int64_t image, const View<T>& view, int varied) {
  const auto parameter = [&](int i) {
    return Dual(scene.cameras[image * scene.camera_size + i], i == varied);
  };
  const Dual position[3] = {parameter(0), parameter(1), parameter(2)};
  const int focal = focal_index(scene.camera_size);
  Dual rotation[3][3];
  if (focal == 6) {
    const Dual axis[3] = {parameter(3), parameter(4), parameter(5)};
    rotation_from_axis_angle(axis, rotation);
  } else {
    const Dual rows[6] = {parameter(3), parameter(4), parameter(5), parameter(6), parameter(7), parameter(8)};
    rotation_from_two_rows(rows, rotation);
  }
  Frame<Dual> frame;
  for (int i = 0; i < 3; ++i) {
    frame.eye[i] = view.rotate_first != 0 ? dot(rotation[i], position) : position[i];
    frame.axes[0][i] = rotation[i][0];
    frame.axes[1][i] = 0 - rotation[i][1];
    frame.axes[2][i] = view.handedness * rotation[i][2];
  }
  frame.lens =
      (view.orthographic() ? Dual(1) : parameter(focal)) * scene.width * inverse(parameter(focal + 1));
  return frame;
}

// Returns whether the camera and the depth limits are valid. `longest_focal` is the batch's.
template <class T>
KP_INLINE bool decode_view(const Scene<T>& scene, const Options& options, int64_t image, T longest_focal,
                           View<T>& out) {
  View<T> view;
  view.bend = options.orthographic ? 0 : 0.25;
  view.handedness = options.right_handed ? -1 : 1;
  view.rotate_first = options.rotate_first;
  const Frame<Dual> frame = decode_frame(scene, image, view, -1);
  double total = frame.lens.value;
  for (int i = 0; i < 3; ++i) {
    view.frame.eye[i] = frame.eye[i].value;
    for (int j = 0; j < 3; ++j) view.frame.axes[i][j] = frame.axes[i][j].value;
    total += frame.eye[i].value + frame.axes[2][i].value;
  }
  view.frame.lens = frame.lens.value;

  const int focal = focal_index(scene.camera_size);
  const T* optics = scene.cameras + image * scene.camera_size + focal;
  const bool has_offsets = scene.camera_size == focal + 4;
  // Orthographic rays leave a pixel's corner, as they do in PyTorch3D.
  const double centre = options.orthographic ? 0 : 0.5;
  view.origin_x = (has_offsets ? std::trunc(double(optics[2])) : 0) + centre - 0.5 * scene.width;
  view.origin_y = (has_offsets ? std::trunc(double(optics[3])) : 0) + centre - 0.5 * scene.height;
  view.pixel = options.orthographic ? 1 : 1 / frame.lens.value;

  const double min_depth = options.min_depth == 0 ? longest_focal + 2e-6 : options.min_depth;
  view.min_depth = min_depth;
  view.max_depth = options.max_depth;
  view.slope = 1 / (kLn2 * options.gamma * (options.max_depth - min_depth));
  view.background_exponent = options.background_depth / (kLn2 * options.gamma);
  view.stop_ratio = options.allowed_difference / (1 - options.allowed_difference);
  out = view;

  const bool finite = std::isfinite(total + view.origin_x + view.origin_y + optics[1]);
  return finite && optics[1] > 0 && (options.orthographic ? optics[0] == 0 : optics[0] > T(1e-6)) &&
         (options.min_depth == 0 || view.min_depth > longest_focal) && options.max_depth > min_depth + 1e-6;
}

// Sums over an image's spheres, from which its camera's gradient follows.
struct CameraSums {
  double moment[3][3];  // of (position - eye) times the position's gradient
  double pull[3];       // of the position's gradient
  double lens;

  template <class T>
  KP_INLINE void add_sphere(const View<T>& view, const T* position, const T* grad_position, T grad_lens) {
    lens += grad_lens;
    for (int j = 0; j < 3; ++j) {
      if (grad_position[j] == 0) continue;  // An unseen sphere's position may be NaN.
      pull[j] += grad_position[j];
      for (int i = 0; i < 3; ++i) moment[i][j] += double(position[i] - view.frame.eye[i]) * grad_position[j];
    }
  }

  KP_INLINE CameraSums operator+(CameraSums other) const {
    other.lens += lens;
    for (int j = 0; j < 3; ++j) {
      other.pull[j] += pull[j];
      for (int i = 0; i < 3; ++i) other.moment[i][j] += moment[i][j];
    }
    return other;
  }
};

template <class T>
KP_INLINE T camera_gradient(const Scene<T>& scene, int64_t image, const CameraSums& sums, int parameter) {
  const Frame<Dual> frame = decode_frame(scene, image, scene.views[image], parameter);
  double gradient = sums.lens * frame.lens.slope;
  for (int j = 0; j < 3; ++j) {
    gradient -= sums.pull[j] * frame.eye[j].slope;
    // The axes are orthonormal, so a centre's gradient along an axis is the position's gradient along it.
    for (const auto& axis : frame.axes) {
      for (int i = 0; i < 3; ++i) gradient += axis[i].slope * sums.moment[i][j] * axis[j].value;
    }
  }
  return gradient;
}

}  // namespace kp::pulsar
