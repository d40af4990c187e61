#include "common/binding.h"

#include "points/points.h"

namespace kp::points {
namespace {

using Optional = std::optional<Tensor>;

// An optional int64 tensor with one entry for each cloud, made contiguous.
Optional per_cloud(const Optional& values, const char* name, Dim& count, Named owner) {
  if (!values) return values;
  check_shape(*values, name, {count});
  check_dtype(*values, name, {DType::Int64});
  check_same_device({owner, {name, values}});
  return contiguous(values);
}

// On a GPU, the kernels check these values.
void check_range(const Optional& values, const char* name, int64_t most) {
  if (!values || !values->is_cpu()) return;
  for (const int64_t value : Sizes(input_data<int64_t>(values), values->numel())) {
    KP_CHECK(0 <= value && value <= most, name, " holds ", value, ", which is outside [0, ", most, "]");
  }
}

// Half types are worked on as float32.
DType working_dtype(const Tensor& tensor, const char* name) {
  return check_floating(tensor, name) == DType::Float64 ? DType::Float64 : DType::Float32;
}

// A checked batch of clouds, in the form that kernels take.
struct Batch {
  Tensor points;
  Optional lengths;

  Batch(const Tensor& given, const char* name, const Optional& given_lengths, const char* lengths_name,
        Dim& count, Dim& dims) {
    Dim capacity("P");
    check_shape(given, name, {count, capacity, dims});
    KP_CHECK(*capacity <= kMaxPoints, name, " has ", *capacity, " points in a cloud; the limit is ",
             kMaxPoints);
    lengths = per_cloud(given_lengths, lengths_name, count, {name, given});
    check_range(lengths, lengths_name, *capacity);
    points = contiguous_as(given, working_dtype(given, name));
  }

  template <class T>
  Clouds<T> clouds() const {
    return {input_data<T>(points), input_data<int64_t>(lengths), points.size(0), points.size(1),
            points.size(2)};
  }
};

std::pair<Batch, Batch> queries_and_targets(const Tensor& p1, const Tensor& p2, const Optional& lengths1,
                                            const Optional& lengths2) {
  check_same_device({{"p1", p1}, {"p2", p2}});
  check_same_dtype({{"p1", p1}, {"p2", p2}});
  Dim count("N"), dims("D");
  return {Batch(p1, "p1", lengths1, "lengths1", count, dims),
          Batch(p2, "p2", lengths2, "lengths2", count, dims)};
}

bool is_manhattan(int64_t norm) {
  KP_CHECK(norm == 1 || norm == 2, "norm must be 1 or 2, got ", norm);
  return norm == 1;
}

Method method_of(int64_t code) {
  KP_CHECK(0 <= code && code <= static_cast<int64_t>(Method::Tree), "there is no method ", code);
  return static_cast<Method>(code);
}

std::tuple<Tensor, Tensor> search_points(const Tensor& p1, const Tensor& p2, const Optional& lengths1,
                                         const Optional& lengths2, int64_t k, bool manhattan,
                                         std::optional<double> radius, Method method) {
  const auto batches = queries_and_targets(p1, p2, lengths1, lengths2);
  const Batch &queries = batches.first, &targets = batches.second;
  const Tensor distances = empty(queries.points, {p1.size(0), p1.size(1), k});
  const Tensor indices = empty(p1, sizes_of(distances), DType::Int64);
  if (indices.numel() > 0) {
    dispatch<float, double>(dtype_of(distances), [&]<class T>() {
      const T reach = static_cast<T>(radius.value_or(0));
      const Search<T> job{
          queries.clouds<T>(),          targets.clouds<T>(), k,      manhattan,
          radius.has_value(),           reach * reach,       method, output_data<T>(distances),
          output_data<int64_t>(indices)};
      with_workspace(p1, kDefaultTempMemMB,
                     [&](Workspace& workspace) { KP_RUN(p1, search, job, workspace); });
    });
  }
  return {contiguous_as(distances, dtype_of(p1)), indices};
}

std::tuple<Tensor, Tensor> knn_points(const Tensor& p1, const Tensor& p2, const Optional& lengths1,
                                      const Optional& lengths2, int64_t k, int64_t norm, int64_t method) {
  return search_points(p1, p2, lengths1, lengths2, k, is_manhattan(norm), std::nullopt, method_of(method));
}

std::tuple<Tensor, Tensor> ball_query(const Tensor& p1, const Tensor& p2, const Optional& lengths1,
                                      const Optional& lengths2, int64_t k, double radius, int64_t method) {
  KP_CHECK(radius >= 0, "radius must not be negative, got ", radius);
  return search_points(p1, p2, lengths1, lengths2, k, false, radius, method_of(method));
}

std::tuple<Tensor, Tensor> neighbour_distances_backward(const Tensor& p1, const Tensor& p2,
                                                        const Optional& lengths1, const Optional& lengths2,
                                                        const Tensor& idx, const Tensor& grad, int64_t norm) {
  const auto batches = queries_and_targets(p1, p2, lengths1, lengths2);
  const Batch &queries = batches.first, &targets = batches.second;
  Dim k("K");
  check_shape(idx, "idx", {p1.size(0), p1.size(1), k});
  check_shape(grad, "grad", {p1.size(0), p1.size(1), k});
  check_dtype(idx, "idx", {DType::Int64});
  check_same_device({{"p1", p1}, {"idx", idx}, {"grad", grad}});
  const DType dtype = dtype_of(queries.points);
  const Tensor indices = contiguous(idx), incoming = contiguous_as(grad, dtype);
  const Tensor of_queries = zeros(p1, {p1.size(0), p1.size(1), p1.size(2)}, dtype);
  const Tensor of_targets = zeros(p2, {p2.size(0), p2.size(1), p2.size(2)}, dtype);
  if (idx.numel() > 0 && p2.numel() > 0) {
    dispatch<float, double>(dtype, [&]<class T>() {
      const DistanceGradient<T> job{
          queries.clouds<T>(),        targets.clouds<T>(),          *k,
          is_manhattan(norm),         input_data<int64_t>(indices), input_data<T>(incoming),
          output_data<T>(of_queries), output_data<T>(of_targets)};
      KP_RUN(p1, distance_gradient, job);
    });
  }
  return {contiguous_as(of_queries, dtype_of(p1)), contiguous_as(of_targets, dtype_of(p1))};
}

// Checked indices into tables of `capacity` rows, each of which is as long as the last axis of `data`.
struct Selection {
  Tensor indices;
  Optional lengths;
  Slots slots;

  Selection(const Tensor& idx, const Optional& given_lengths, int64_t capacity, const Tensor& data,
            const char* name) {
    Dim count("N", data.size(0)), rows("L"), k("K");
    check_shape(idx, "idx", {count, rows, k});
    check_dtype(idx, "idx", {DType::Int64});
    check_same_device({{name, data}, {"idx", idx}});
    KP_CHECK(data.size(data.dim() - 1) <= kMaxRowWidth, name, " has rows of over ", kMaxRowWidth, " values");
    lengths = per_cloud(given_lengths, "lengths", count, {name, data});
    check_range(lengths, "lengths", capacity);
    indices = contiguous(idx);
    slots = {input_data<int64_t>(indices), input_data<int64_t>(lengths), *count, *rows, *k, capacity};
  }
};

Tensor knn_gather(const Tensor& x, const Tensor& idx, const Optional& lengths) {
  Dim count("N"), capacity("M"), width("U");
  check_shape(x, "x", {count, capacity, width});
  const Selection selection(idx, lengths, *capacity, x, "x");
  const Tensor table = contiguous(x), out = empty(x, {*count, idx.size(1), idx.size(2), *width});
  const int64_t row_bytes = *width * x.element_size();
  if (out.numel() > 0) KP_RUN(x, gather, selection.slots, input_data(table), row_bytes, output_data(out));
  return out;
}

Tensor knn_gather_backward(const Tensor& grad, const Tensor& idx, const Optional& lengths, int64_t capacity) {
  Dim count("N"), rows("L"), k("K"), width("U");
  check_shape(grad, "grad", {count, rows, k, width});
  check_shape(idx, "idx", {count, rows, k});
  const Selection selection(idx, lengths, capacity, grad, "grad");
  const Tensor values = contiguous_as(grad, working_dtype(grad, "grad"));
  const Tensor table = zeros(values, {*count, capacity, *width});
  if (values.numel() > 0) {
    dispatch<float, double>(dtype_of(values), [&]<class T>() {
      KP_RUN(grad, scatter_add, selection.slots, input_data<T>(values), *width, output_data<T>(table));
    });
  }
  return contiguous_as(table, dtype_of(grad));
}

template <class T>
void check_starts(const Sampling<T>& job) {
  for (int64_t n = 0; n < job.clouds.count; ++n) {
    const int64_t length = job.clouds.length(n), start = job.starts[n];
    const bool unused = length == 0 || (job.counts && job.counts[n] == 0);
    KP_CHECK(unused || (0 <= start && start < length), "start_idxs holds ", start, " for a cloud of ", length,
             " points");
  }
}

Tensor sample_farthest_points(const Tensor& points, const Optional& lengths, const Optional& counts,
                              const Optional& start_idxs, int64_t k, int64_t method) {
  Dim count("N"), dims("D");
  const Batch batch(points, "points", lengths, "lengths", count, dims);
  const Optional wanted = per_cloud(counts, "K", count, {"points", points});
  const Optional starts = per_cloud(start_idxs, "start_idxs", count, {"points", points});
  check_range(wanted, "K", k);
  const Tensor indices = empty(points, {*count, k}, DType::Int64);
  if (indices.numel() == 0) return indices;
  dispatch<float, double>(dtype_of(batch.points), [&]<class T>() {
    const Sampling<T> job{batch.clouds<T>(), input_data<int64_t>(wanted),  input_data<int64_t>(starts), k,
                          method_of(method), output_data<int64_t>(indices)};
    if (starts && points.is_cpu()) check_starts(job);
    with_workspace(points, kDefaultTempMemMB,
                   [&](Workspace& workspace) { KP_RUN(points, sample, job, workspace); });
  });
  return indices;
}

KP_OPERATOR(knn_points,
            "(Tensor p1, Tensor p2, Tensor? lengths1, Tensor? lengths2, SymInt K, int norm, int method) -> "
            "(Tensor, Tensor)");
KP_OPERATOR(ball_query,
            "(Tensor p1, Tensor p2, Tensor? lengths1, Tensor? lengths2, SymInt K, float radius, int method) "
            "-> (Tensor, Tensor)");
KP_OPERATOR(neighbour_distances_backward,
            "(Tensor p1, Tensor p2, Tensor? lengths1, Tensor? lengths2, Tensor idx, Tensor grad, int norm) "
            "-> (Tensor, Tensor)");
KP_OPERATOR(knn_gather, "(Tensor x, Tensor idx, Tensor? lengths) -> Tensor");
KP_OPERATOR(knn_gather_backward, "(Tensor grad, Tensor idx, Tensor? lengths, SymInt M) -> Tensor");
KP_OPERATOR(
    sample_farthest_points,
    "(Tensor points, Tensor? lengths, Tensor? counts, Tensor? start_idxs, SymInt K, int method) -> Tensor");

}  // namespace
}  // namespace kp::points
