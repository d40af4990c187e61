#include "common/binding.h"

#include "compositing/blend.h"
#include "compositing/composite.h"

namespace kp::compositing {
namespace {

Planes planes_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {input_data(tensor), strides[0], strides[1], strides[2], strides[3]};
}

Scene check_scene(const Tensor& pointsidx, const Tensor& alphas, const Tensor& pt_clds, Weighting weighting) {
  Dim n("N"), k("K"), h("H"), w("W"), c("C"), p("P");
  check_shape(pointsidx, "pointsidx", {n, k, h, w});
  check_shape(alphas, "alphas", {n, k, h, w});
  check_shape(pt_clds, "pt_clds", {c, p});
  const DType index_dtype = check_dtype(pointsidx, "pointsidx", {DType::Int32, DType::Int64});
  const DType dtype = check_dtype(alphas, "alphas", {DType::Float32, DType::Float64});
  check_same_dtype({{"alphas", alphas}, {"pt_clds", pt_clds}});
  check_same_device({{"pointsidx", pointsidx}, {"alphas", alphas}, {"pt_clds", pt_clds}});
  return {weighting,
          dtype,
          index_dtype,
          *n,
          *k,
          *h,
          *w,
          *c,
          *p,
          planes_of(pointsidx),
          planes_of(alphas),
          input_data(pt_clds),
          pt_clds.stride(0),
          pt_clds.stride(1)};
}

template <Weighting kWeighting>
Tensor composite(const Tensor& pointsidx, const Tensor& alphas, const Tensor& pt_clds) {
  const Scene scene = check_scene(pointsidx, alphas, pt_clds, kWeighting);
  const Tensor image = empty(alphas, {scene.images, scene.channels, scene.height, scene.width});
  with_workspace(alphas, kDefaultTempMemMB, [&](Workspace& workspace) {
    KP_RUN(alphas, composite, scene, output_data(image), workspace);
  });
  return image;
}

Tensor weighted_sum(const Tensor& pointsidx, const Tensor& alphas, const Tensor& pt_clds) {
  return composite<Weighting::Plain>(pointsidx, alphas, pt_clds);
}

Tensor norm_weighted_sum(const Tensor& pointsidx, const Tensor& alphas, const Tensor& pt_clds) {
  return composite<Weighting::Normalised>(pointsidx, alphas, pt_clds);
}

Tensor alpha_composite(const Tensor& pointsidx, const Tensor& alphas, const Tensor& pt_clds) {
  return composite<Weighting::Over>(pointsidx, alphas, pt_clds);
}

// A gradient that is not wanted comes back empty.
std::tuple<Tensor, Tensor> composite_backward(const Tensor& pointsidx, const Tensor& alphas,
                                              const Tensor& pt_clds, const Tensor& grad, int64_t weighting,
                                              bool for_alphas, bool for_features) {
  KP_CHECK(0 <= weighting && weighting <= static_cast<int>(Weighting::Over), "there is no weighting ",
           weighting);
  const Scene scene = check_scene(pointsidx, alphas, pt_clds, static_cast<Weighting>(weighting));
  check_shape(grad, "grad", {scene.images, scene.channels, scene.height, scene.width});
  check_same_dtype({{"alphas", alphas}, {"grad", grad}});
  check_same_device({{"alphas", alphas}, {"grad", grad}});
  const Tensor grad_alphas = for_alphas ? empty(alphas, sizes_of(alphas)) : empty(alphas, {0});
  const Tensor grad_features = for_features ? empty(pt_clds, sizes_of(pt_clds)) : empty(pt_clds, {0});
  const Gradients out{for_alphas ? output_data(grad_alphas) : nullptr,
                      for_features ? output_data(grad_features) : nullptr};
  with_workspace(alphas, kDefaultTempMemMB, [&](Workspace& workspace) {
    KP_RUN(alphas, composite_backward, scene, planes_of(grad), out, workspace);
  });
  return {grad_alphas, grad_features};
}

// The checked fragments, and the contiguous tensors that they point into. `pixels` has a row for each pixel.
struct BlendArguments {
  Tensor faces, dists;
  Fragments fragments;

  BlendArguments(const Tensor& pixels, const char* name, int64_t channels, const Tensor& pix_to_face,
                 const Tensor& distances, double sigma)
      : faces(contiguous(pix_to_face)), dists(contiguous(distances)) {
    Dim n("N"), h("H"), w("W"), k("K");
    check_shape(faces, "pix_to_face", {n, h, w, k});
    check_shape(dists, "dists", {n, h, w, k});
    check_shape(pixels, name, {n, h, w, channels});
    KP_CHECK(*k > 0 && sigma > 0, "K and sigma must be positive, got ", *k, " and ", sigma);
    check_dtype(faces, "pix_to_face", {DType::Int64});
    const DType dtype = check_dtype(dists, "dists", {DType::Float32, DType::Float64});
    check_same_dtype({{name, pixels}, {"dists", dists}});
    check_same_device({{name, pixels}, {"pix_to_face", faces}, {"dists", dists}});
    fragments = {dtype, *n * *h * *w, *k, input_data<int64_t>(faces), input_data(dists), sigma};
  }
};

// `colors` is slot 0 alone. As a view of contiguous colours its pixels are evenly spaced, and it is read in
// place.
Tensor sigmoid_alpha_blend(const Tensor& colors, const Tensor& pix_to_face, const Tensor& dists,
                           double sigma) {
  const BlendArguments args(colors, "colors", 3, pix_to_face, dists, sigma);
  const Sizes sizes = sizes_of(colors);
  const auto strides = colors.strides();
  const bool even =
      strides[3] == 1 && strides[1] == strides[2] * sizes[2] && strides[0] == strides[1] * sizes[1];
  const Tensor rgb = even ? colors : contiguous(colors),
               rgba = empty(colors, {sizes[0], sizes[1], sizes[2], 4});
  KP_RUN(colors, blend, args.fragments, input_data(rgb), even ? strides[2] : 3, output_data(rgba));
  return rgba;
}

Tensor sigmoid_alpha_blend_backward(const Tensor& grad, const Tensor& pix_to_face, const Tensor& dists,
                                    double sigma) {
  const BlendArguments args(grad, "grad", 4, pix_to_face, dists, sigma);
  const Tensor grad_rgba = contiguous(grad), grad_dists = empty(dists, sizes_of(dists));
  KP_RUN(grad, blend_backward, args.fragments, input_data(grad_rgba), output_data(grad_dists));
  return grad_dists;
}

KP_OPERATOR(weighted_sum, "(Tensor pointsidx, Tensor alphas, Tensor pt_clds) -> Tensor");
KP_OPERATOR(norm_weighted_sum, "(Tensor pointsidx, Tensor alphas, Tensor pt_clds) -> Tensor");
KP_OPERATOR(alpha_composite, "(Tensor pointsidx, Tensor alphas, Tensor pt_clds) -> Tensor");
KP_OPERATOR(composite_backward,
            "(Tensor pointsidx, Tensor alphas, Tensor pt_clds, Tensor grad, int weighting, bool for_alphas, "
            "bool for_features) -> (Tensor, Tensor)");
KP_OPERATOR(sigmoid_alpha_blend, "(Tensor colors, Tensor pix_to_face, Tensor dists, float sigma) -> Tensor");
KP_OPERATOR(sigmoid_alpha_blend_backward,
            "(Tensor grad, Tensor pix_to_face, Tensor dists, float sigma) -> Tensor");

}  // namespace
}  // namespace kp::compositing
