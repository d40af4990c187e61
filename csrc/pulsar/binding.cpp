#include "common/binding.h"

#include "pulsar/pulsar.h"

namespace kp::pulsar {
namespace {

using Optional = std::optional<Tensor>;

// Pixel coordinates stay exact in float, tiles countable in an int, and channel groups within a grid's
// height.
constexpr int64_t kMaxSide = 1 << 18, kMaxChannels = 1 << 16, kMaxTracked = 128;

// A scene's checked, contiguous tensors. Either all have a leading batch axis, or none has.
class Inputs {
 public:
  Inputs(const Tensor& vert_pos, const Tensor& vert_col, const Tensor& vert_rad, const Optional& opacity,
         const Tensor& cam_params, int64_t width, int64_t height)
      : dtype(check_dtype(vert_pos, "vert_pos", {DType::Float32, DType::Float64})),
        batched_(vert_pos.dim() > 2),
        batch_("B", batched_ ? kUnknown : 1),
        width_(width),
        height_(height),
        positions_(contiguous(vert_pos)),
        radii_(contiguous(vert_rad)),
        cameras_(contiguous(cam_params)),
        colours_(contiguous(vert_col)),
        opacities_(contiguous(opacity)) {
    check(vert_pos, "vert_pos", {spheres, 3});
    check(vert_col, "vert_col", {spheres, channels});
    check(vert_rad, "vert_rad", {spheres});
    if (opacity) check(*opacity, "opacity", {spheres});
    check(cam_params, "cam_params", {camera_size});
    const int64_t size = *camera_size;
    KP_CHECK(size == 8 || size == 10 || size == 11 || size == 13,
             "cam_params must hold 8, 10, 11 or 13 numbers, not ", size);
    KP_CHECK(0 < lesser(width, height) && greater(width, height) <= kMaxSide,
             "width and height must be from 1 to ", kMaxSide);
    KP_CHECK(0 < *channels && *channels <= kMaxChannels, "there must be from 1 to ", kMaxChannels,
             " channels");
    KP_CHECK(*batch_ * *spheres < INT32_MAX, "a batch must hold fewer than 2^31 - 1 spheres in all");
  }

  // `expected` leaves the batch axis out. The dtype is by default the scene's.
  void check(const Tensor& tensor, const char* name, std::initializer_list<DimExpr> expected,
             std::optional<DType> own_dtype = std::nullopt) {
    std::vector<DimExpr> all(batched_, batch_);
    all.insert(all.end(), expected);
    check_sizes(sizes_of(tensor), name, all, Rank::Exact);
    check_dtype(tensor, name, {own_dtype.value_or(dtype)});
    check_same_device({{"vert_pos", positions_}, {name, tensor}});
  }

  Tensor empty(std::initializer_list<int64_t> sizes, std::optional<DType> own_dtype = std::nullopt) const {
    std::vector<int64_t> all(batched_, *batch_);
    all.insert(all.end(), sizes);
    return kp::empty(positions_, all, own_dtype);
  }

  template <class T>
  Scene<T> scene(const Tensor& views) const {
    return {*batch_,
            *spheres,
            int(width_),
            int(height_),
            int(*channels),
            int(*camera_size),
            input_data<T>(positions_),
            input_data<T>(colours_),
            input_data<T>(radii_),
            input_data<T>(opacities_),
            input_data<T>(cameras_),
            input_data<View<T>>(views)};
  }

  const DType dtype;
  Dim spheres{"P"}, channels{"C"}, camera_size{"K"};

 private:
  bool batched_;
  Dim batch_;
  int64_t width_, height_;
  Tensor positions_, radii_, cameras_, colours_;
  Optional opacities_;
};

// torch's stable sort along the last axis, which exists for every device.
Tensor argsort(const Tensor& keys) {
  using torch::stable::detail::from, torch::stable::detail::to;
  StableIValue stack[] = {from(keys), from(std::optional(true)), from(int64_t{-1}), from(false)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "stable", stack, TORCH_ABI_VERSION));
  const Tensor sorted = to<Tensor>(stack[0]);
  return contiguous(to<Tensor>(stack[1]));
}

Tensor on_host(double value) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_scalar_to_tensor_float64(value, &handle));
  return Tensor(handle);
}

// The image and the info; the shortest focal length, on the host, for a warning; and what backward needs.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> pulsar_render(
    const Tensor& vert_pos, const Tensor& vert_col, const Tensor& vert_rad, const Optional& opacity,
    const Tensor& cam_params, const Optional& bg_col, int64_t width, int64_t height, bool orthographic,
    bool right_handed, bool rotate_first, double gamma, double min_depth, double max_depth,
    double background_depth, double allowed_difference, int64_t max_hits, int64_t tracked, bool count_hits) {
  Inputs inputs(vert_pos, vert_col, vert_rad, opacity, cam_params, width, height);
  if (bg_col) {
    check_shape(*bg_col, "bg_col", {inputs.channels});
    check_dtype(*bg_col, "bg_col", {inputs.dtype});
    check_same_device({{"vert_pos", vert_pos}, {"bg_col", bg_col}});
  }
  KP_CHECK(0 <= tracked && tracked <= kMaxTracked, "at most ", kMaxTracked, " hits can be tracked, not ",
           tracked);

  const Options options{orthographic, right_handed, rotate_first,     gamma,
                        min_depth,    max_depth,    background_depth, allowed_difference};
  const Optional background = contiguous(bg_col);
  const Tensor views = inputs.empty({kViewSize}), status = empty(vert_pos, {2});
  const Tensor keys =
      inputs.empty({*inputs.spheres}, inputs.dtype == DType::Float32 ? DType::Int32 : DType::Int64);
  const Tensor image = inputs.empty({height, width, count_hits ? 1 : *inputs.channels});
  const Tensor info = inputs.empty({height, width, tracked ? 3 + 2 * tracked : 0}, DType::Int32);
  const Tensor sums = inputs.empty({height, width, 2}), stops = inputs.empty({height, width}, DType::Int32);
  const Tensor ranks = inputs.empty({*inputs.spheres}, DType::Int32);
  Verdict verdict;
  dispatch<float, double>(inputs.dtype, [&]<class T>() {
    const Scene<T> scene = inputs.scene<T>(views);
    const Prepared<T> prepared{output_data<View<T>>(views), output_data<Key<T>>(keys),
                               output_data<T>(status)};
    verdict = KP_RUN(vert_pos, prepare, scene, options, prepared);
    KP_CHECK(verdict.valid, "a radius, an opacity, a camera or a depth limit is out of range");

    const bool few = !vert_pos.is_cpu() && scene.batch * scene.spheres * scene.spheres <= kMaxPairsToCompare;
    Optional order;
    if (!few) order.emplace(argsort(keys));
    const Rendering<T> out{input_data<T>(background),
                           prepared.keys,
                           input_data<int64_t>(order),
                           int(lesser<int64_t>(max_hits, INT32_MAX)),
                           int(tracked),
                           count_hits,
                           output_data<T>(image),
                           tracked ? output_data<float>(info) : nullptr,
                           output_data<T>(sums),
                           output_data<int32_t>(stops),
                           output_data<int32_t>(ranks)};
    with_workspace(vert_pos, 0,
                   [&](Workspace& workspace) { KP_RUN(vert_pos, render, scene, out, workspace); });
  });
  return {image, info, on_host(verdict.shortest_focal), views, sums, stops, ranks};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> pulsar_backward(
    const Tensor& grad_image, const Tensor& vert_pos, const Tensor& vert_col, const Tensor& vert_rad,
    const Optional& opacity, const Tensor& cam_params, const Tensor& views, const Tensor& image,
    const Tensor& sums, const Tensor& stops, const Tensor& ranks, int64_t width, int64_t height,
    bool with_camera) {
  Inputs inputs(vert_pos, vert_col, vert_rad, opacity, cam_params, width, height);
  inputs.check(grad_image, "grad_image", {height, width, inputs.channels});
  inputs.check(views, "views", {kViewSize});
  inputs.check(image, "image", {height, width, inputs.channels});
  inputs.check(sums, "sums", {height, width, 2});
  inputs.check(stops, "stops", {height, width}, DType::Int32);
  inputs.check(ranks, "ranks", {inputs.spheres}, DType::Int32);

  const Tensor dense[] = {contiguous(views), contiguous(grad_image), contiguous(image),
                          contiguous(sums),  contiguous(stops),      contiguous(ranks)};
  const int64_t spheres = *inputs.spheres;
  const Tensor positions = inputs.empty({spheres, 3}), colours = inputs.empty({spheres, *inputs.channels});
  const Tensor radii = inputs.empty({spheres}), opacities = inputs.empty({opacity ? spheres : 0});
  const Tensor cameras = inputs.empty({with_camera ? *inputs.camera_size : 0});
  dispatch<float, double>(inputs.dtype, [&]<class T>() {
    const Scene<T> scene = inputs.scene<T>(dense[0]);
    const Backward<T> grads{input_data<T>(dense[1]),
                            input_data<T>(dense[2]),
                            input_data<T>(dense[3]),
                            input_data<int32_t>(dense[4]),
                            input_data<int32_t>(dense[5]),
                            output_data<T>(positions),
                            output_data<T>(colours),
                            output_data<T>(radii),
                            opacity ? output_data<T>(opacities) : nullptr,
                            with_camera ? output_data<T>(cameras) : nullptr};
    with_workspace(vert_pos, 0,
                   [&](Workspace& workspace) { KP_RUN(vert_pos, backward, scene, grads, workspace); });
  });
  return {positions, colours, radii, opacities, cameras};
}

KP_OPERATOR(
    pulsar_render,
    "(Tensor vert_pos, Tensor vert_col, Tensor vert_rad, Tensor? opacity, Tensor cam_params, Tensor? bg_col, "
    "SymInt width, SymInt height, bool orthographic, bool right_handed, bool rotate_first, float gamma, "
    "float min_depth, float max_depth, float background_depth, float allowed_difference, int max_hits, "
    "int tracked, bool count_hits) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
KP_OPERATOR(
    pulsar_backward,
    "(Tensor grad_image, Tensor vert_pos, Tensor vert_col, Tensor vert_rad, Tensor? opacity, Tensor "
    "cam_params, "
    "Tensor views, Tensor image, Tensor sums, Tensor stops, Tensor ranks, SymInt width, SymInt height, "
    "bool with_camera) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

}  // namespace
}  // namespace kp::pulsar
