#include "common/binding.h"

#include "rays/rays.h"

namespace kp::rays {
namespace {

using Maybe = std::optional<Tensor>;

// The checked arguments, and the contiguous tensors that `views` points into.
struct Arguments {
  Tensor viewpos, viewrot, focal, princpt;
  Maybe pixelcoords;
  Views views;

  Arguments(const Tensor& pos, const Tensor& rot, const Tensor& f, const Tensor& centre, const Maybe& coords,
            int64_t width, int64_t height, double volradius)
      : viewpos(contiguous(pos)),
        viewrot(contiguous(rot)),
        focal(contiguous(f)),
        princpt(contiguous(centre)),
        pixelcoords(contiguous(coords)) {
    KP_CHECK(0 <= lesser(width, height) && greater(width, height) <= INT32_MAX,
             "width and height must be in [0, 2^31), got ", width, " and ", height);
    Dim n("N"), h("H", height), w("W", width);
    check_shape(pos, "viewpos", {n, 3});
    check_shape(rot, "viewrot", {n, 3, 3});
    check_shape(f, "focal", {n, 2});
    check_shape(centre, "princpt", {n, 2});
    if (coords) check_shape(*coords, "pixelcoords", {n, h, w, 2});
    const DType dtype = check_dtype(pos, "viewpos", {DType::Float32, DType::Float64});
    const std::initializer_list<Named> all = {
        {"viewpos", pos}, {"viewrot", rot}, {"focal", f}, {"princpt", centre}, {"pixelcoords", coords}};
    check_same_dtype(all);
    check_same_device(all);

    views = {dtype,
             *n,
             height,
             width,
             input_data(viewpos),
             input_data(viewrot),
             input_data(focal),
             input_data(princpt),
             input_data(pixelcoords),
             volradius};
  }

  Tensor per_pixel(int64_t channels) const {
    return empty(viewpos, {views.images, views.height, views.width, channels});
  }

  Maybe gradient(const Maybe& tensor, const char* name, int64_t channels) const {
    if (tensor) check_shape(*tensor, name, {views.images, views.height, views.width, channels});
    check_same_dtype({{"viewpos", viewpos}, {name, tensor}});
    check_same_device({{"viewpos", viewpos}, {name, tensor}});
    return contiguous(tensor);
  }
};

std::tuple<Tensor, Tensor, Tensor> compute_raydirs(const Tensor& viewpos, const Tensor& viewrot,
                                                   const Tensor& focal, const Tensor& princpt,
                                                   const Maybe& pixelcoords, int64_t width, int64_t height,
                                                   double volradius) {
  const Arguments args(viewpos, viewrot, focal, princpt, pixelcoords, width, height, volradius);
  const Tensor raypos = args.per_pixel(3), raydir = args.per_pixel(3), tminmax = args.per_pixel(2);
  const Rays rays{output_data(raypos), output_data(raydir), output_data(tminmax)};
  KP_RUN(viewpos, trace, args.views, rays);
  return {raypos, raydir, tminmax};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> compute_raydirs_backward(
    const Tensor& viewpos, const Tensor& viewrot, const Tensor& focal, const Tensor& princpt,
    const Maybe& pixelcoords, int64_t width, int64_t height, double volradius, const Maybe& grad_raypos,
    const Maybe& grad_raydir, const Maybe& grad_tminmax, bool for_pixelcoords) {
  const Arguments args(viewpos, viewrot, focal, princpt, pixelcoords, width, height, volradius);
  const Maybe raypos = args.gradient(grad_raypos, "grad_raypos", 3),
              raydir = args.gradient(grad_raydir, "grad_raydir", 3),
              tminmax = args.gradient(grad_tminmax, "grad_tminmax", 2);
  const auto like = [](const Tensor& tensor) { return empty(tensor, sizes_of(tensor)); };
  const Tensor pos = like(viewpos), rot = like(viewrot), f = like(focal), centre = like(princpt),
               coords = args.per_pixel(for_pixelcoords ? 2 : 0);
  const RayGradients in{input_data(raypos), input_data(raydir), input_data(tminmax)};
  const ViewGradients out{output_data(pos), output_data(rot), output_data(f), output_data(centre),
                          for_pixelcoords ? output_data(coords) : nullptr};
  with_workspace(viewpos, kDefaultTempMemMB, [&](Workspace& workspace) {
    KP_RUN(viewpos, trace_backward, args.views, in, out, workspace);
  });
  return {pos, rot, f, centre, coords};
}

#define KP_VIEWS                                                                                             \
  "Tensor viewpos, Tensor viewrot, Tensor focal, Tensor princpt, Tensor? pixelcoords, SymInt width, SymInt " \
  "height, float volradius"
KP_OPERATOR(compute_raydirs, "(" KP_VIEWS ") -> (Tensor, Tensor, Tensor)");
KP_OPERATOR(compute_raydirs_backward, "(" KP_VIEWS
                                      ", Tensor? grad_raypos, Tensor? grad_raydir, Tensor? grad_tminmax, "
                                      "bool for_pixelcoords) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

}  // namespace
}  // namespace kp::rays
