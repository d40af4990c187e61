#include "common/binding.h"

#include "reductions/axis.h"
#include "reductions/segments.h"

namespace kp::reductions {
namespace {

int64_t product(Sizes sizes) {
  int64_t result = 1;
  for (int64_t size : sizes) result *= size;
  return result;
}

Fold check_fold(int64_t fold, std::initializer_list<Fold> allowed) {
  for (Fold candidate : allowed) {
    if (static_cast<int64_t>(candidate) == fold) return candidate;
  }
  fail_argument({"this operator does not have fold ", fold});
}

DType result_dtype(DType dtype, Fold fold) {
  if (fold == Fold::Min || fold == Fold::Max) return dtype;
  return is_floating(dtype) && fold != Fold::ArgMin && fold != Fold::ArgMax ? dtype : DType::Int64;
}

// Allocates a result, has `kernel(output)` fill it, and narrows it again if the input was widened.
template <class Kernel>
Tensor compute(const Tensor& input, DType dtype, Fold fold, Sizes shape, const Kernel& kernel) {
  const Tensor output =
      empty(input, shape, result_dtype(dtype == DType::UInt8 ? dtype_of(input) : dtype, fold));
  kernel(output_data(output));
  return contiguous_as(output, result_dtype(dtype_of(input), fold));
}

Axis axis_of(const Tensor& a, int64_t begin, int64_t end) {
  const Sizes sizes = sizes_of(a);
  KP_CHECK(0 <= begin && begin <= end && end <= a.dim(), "axes ", begin, " to ", end, " are out of range");
  return {product(sizes.first(begin)), product(sizes.subspan(begin, end - begin)),
          product(sizes.subspan(end))};
}

void check_cub(bool cub, const Tensor& tensor, Fold fold, bool suits) {
  const bool rare = fold == Fold::Prod || fold == Fold::ArgMin || fold == Fold::ArgMax;
  KP_CHECK(
      !cub || (KP_WITH_CUB && !tensor.is_cpu() && suits && (!rare || dtype_of(tensor) == DType::Float32)),
      "CUB cannot serve this call");
}

// Reduces the neighbouring axes from `begin` up to `end`.
Tensor reduce_axes(const Tensor& a, int64_t begin, int64_t end, int64_t code, bool cub,
                   int64_t max_temp_mem_MB) {
  const Fold fold =
      check_fold(code, {Fold::Sum, Fold::Prod, Fold::Min, Fold::Max, Fold::ArgMin, Fold::ArgMax});
  const Axis axis = axis_of(a, begin, end);
  const DType dtype = check_number(a, "a");
  KP_CHECK(axis.size() > 0, "a must not be empty");
  check_cub(cub, a, fold, axis.inner == 1);

  std::vector<int64_t> shape(sizes_of(a).begin(), sizes_of(a).end());
  shape.erase(shape.begin() + begin, shape.begin() + end);
  const Tensor input = readable_as(a, dtype);
  return compute(a, dtype, fold, shape, [&](void* output) {
    const AxisReduction problem{axis, fold, dtype, input_data(input), output};
    with_workspace(a, max_temp_mem_MB,
                   [&](Workspace& workspace) { KP_RUN_OR_CUB(cub, a, reduce_axis, problem, workspace); });
  });
}

Tensor scan(const Tensor& a, const std::optional<Tensor>& scales, int64_t dim, Fold fold, bool reverse,
            bool cub, int64_t max_temp_mem_MB) {
  const Axis axis = axis_of(a, dim, dim + 1);
  DType dtype = check_number(a, "a");
  if (fold == Fold::Prod && !is_floating(dtype)) dtype = DType::Int64;
  check_cub(cub, a, fold, axis.columns() <= 1 && !reverse);

  const Tensor input = readable_as(a, dtype);
  const std::optional<Tensor> factors = contiguous(scales);
  return compute(a, dtype, fold, sizes_of(a), [&](void* output) {
    if (axis.size() == 0) return;
    const AxisScan problem{axis, fold, reverse, dtype, input_data(input), input_data(factors), output};
    with_workspace(a, max_temp_mem_MB,
                   [&](Workspace& workspace) { KP_RUN_OR_CUB(cub, a, scan_axis, problem, workspace); });
  });
}

Tensor scan_axis(const Tensor& a, int64_t axis, int64_t code, bool reverse, bool cub,
                 int64_t max_temp_mem_MB) {
  return scan(a, std::nullopt, axis, check_fold(code, {Fold::Sum, Fold::Prod}), reverse, cub,
              max_temp_mem_MB);
}

// u[i] = scales[i] * u[i - 1] + shifts[i], or with u[i + 1] in reverse.
Tensor linear_recurrence(const Tensor& scales, const Tensor& shifts, int64_t axis, bool reverse,
                         int64_t max_temp_mem_MB) {
  check_dtype(shifts, "shifts", {DType::Float32, DType::Float64});
  check_same_dtype({{"scales", scales}, {"shifts", shifts}});
  check_same_device({{"scales", scales}, {"shifts", shifts}});
  KP_CHECK(scales.sizes().equals(shifts.sizes()), "scales and shifts must have one shape");
  return scan(shifts, scales, axis, Fold::Sum, reverse, false, max_temp_mem_MB);
}

// Returns the number of segments.
int64_t check_offsets(const Tensor& offsets, const char* name) {
  Dim count("S");
  check_shape(offsets, name, {count + 1});
  check_dtype(offsets, name, {DType::Int32, DType::Int64});
  return *count;
}

Offsets offsets_of(const Tensor& offsets) { return {input_data(offsets), dtype_of(offsets) == DType::Int64}; }

std::vector<int64_t> with_rows(const Tensor& tensor, int64_t rows) {
  std::vector<int64_t> shape(sizes_of(tensor).begin(), sizes_of(tensor).end());
  shape[0] = rows;
  return shape;
}

Tensor segment_reduce(const Tensor& data, const Tensor& offsets, int64_t code, bool cub,
                      int64_t max_temp_mem_MB) {
  const Fold fold = check_fold(code, {Fold::Sum, Fold::Mean, Fold::Min, Fold::Max});
  const int64_t count = check_offsets(offsets, "offsets");
  Dim rows("F");
  check_shape(data, "data", {rows}, Rank::IgnoreLast);
  check_same_device({{"data", data}, {"offsets", offsets}});
  const DType dtype = fold == Fold::Mean ? check_floating(data, "data") : check_number(data, "data");
  const int64_t width = product(sizes_of(data).subspan(1));
  KP_CHECK(width > 0, "the rows of data must not be empty");
  check_cub(cub, data, fold, width == 1);

  const Tensor input = readable_as(data, dtype), starts = contiguous(offsets);
  return compute(data, dtype, fold, with_rows(data, count), [&](void* output) {
    const SegmentReduction problem{
        {offsets_of(starts), count, *rows, false}, width, fold, dtype, input_data(input), output};
    with_workspace(data, max_temp_mem_MB, [&](Workspace& workspace) {
      KP_RUN_OR_CUB(cub, data, reduce_segments, problem, workspace);
    });
  });
}

Tensor segment_spread(const Tensor& values, const Tensor& offsets, int64_t rows) {
  const int64_t count = check_offsets(offsets, "offsets");
  check_shape(values, "values", {count}, Rank::IgnoreLast);
  check_floating(values, "values");
  check_same_device({{"values", values}, {"offsets", offsets}});

  const Tensor input = contiguous(values), starts = contiguous(offsets);
  const Tensor output = empty(values, with_rows(values, rows));
  if (output.numel() == 0) return output;
  const int64_t row_bytes = product(sizes_of(values).subspan(1)) * values.element_size();
  const SegmentSpread problem{
      {offsets_of(starts), count, rows, false}, row_bytes, input_data(input), output_data(output)};
  KP_RUN(values, spread_segments, problem);
  return output;
}

// The checked arguments of a CSR product, kept alive while a kernel reads them.
struct CsrArguments {
  Tensor indptr, indices, data, x;
  int64_t rows;

  CsrArguments(const Tensor& indptr, const Tensor& indices, const Tensor& data, const Tensor& x)
      : indptr(contiguous(indptr)),
        indices(contiguous(indices)),
        data(contiguous(data)),
        x(contiguous(x)),
        rows(check_offsets(indptr, "indptr")) {
    Dim entries("nnz");
    check_shape(indices, "indices", {entries});
    check_shape(data, "data", {entries});
    check_shape(x, "x", {Dim("C")});
    check_floating(data, "data");
    check_same_dtype({{"indptr", indptr}, {"indices", indices}});
    check_same_dtype({{"data", data}, {"x", x}});
    check_same_device({{"indptr", indptr}, {"indices", indices}, {"data", data}, {"x", x}});
  }

  CsrProduct with(const void* y) const {
    return {{offsets_of(indptr), rows, data.numel(), true},
            dtype_of(x),
            input_data(indices),
            input_data(data),
            input_data(x),
            x.numel(),
            const_cast<void*>(y)};
  }
};

Tensor csr_matvec(const Tensor& indptr, const Tensor& indices, const Tensor& data, const Tensor& x,
                  int64_t max_temp_mem_MB) {
  const CsrArguments arguments(indptr, indices, data, x);
  const Tensor y = empty(x, {arguments.rows});
  const CsrProduct problem = arguments.with(output_data(y));
  with_workspace(x, max_temp_mem_MB,
                 [&](Workspace& workspace) { KP_RUN(x, multiply_csr, problem, workspace); });
  return y;
}

// A gradient that is not wanted comes back empty.
std::tuple<Tensor, Tensor> csr_matvec_backward(const Tensor& grad, const Tensor& indptr,
                                               const Tensor& indices, const Tensor& data, const Tensor& x,
                                               bool for_data, bool for_x) {
  const CsrArguments arguments(indptr, indices, data, x);
  check_shape(grad, "grad", {arguments.rows});
  check_dtype(grad, "grad", {DType::Float32, DType::Float64});
  check_same_dtype({{"x", x}, {"grad", grad}});
  check_same_device({{"x", x}, {"grad", grad}});

  const Tensor incoming = contiguous(grad);
  const Tensor grad_data = empty(x, {for_data ? data.numel() : 0}),
               grad_x = zeros(x, {for_x ? x.numel() : 0});
  const CsrGradients problem{arguments.with(input_data(incoming)),
                             for_data ? output_data(grad_data) : nullptr,
                             for_x ? output_data(grad_x) : nullptr};
  KP_RUN(x, differentiate_csr, problem);
  return {grad_data, grad_x};
}

KP_OPERATOR(reduce_axes, "(Tensor a, int begin, int end, int fold, bool cub, int max_temp_mem_MB) -> Tensor");
KP_OPERATOR(scan_axis,
            "(Tensor a, int axis, int fold, bool reverse, bool cub, int max_temp_mem_MB) -> Tensor");
KP_OPERATOR(linear_recurrence,
            "(Tensor scales, Tensor shifts, int axis, bool reverse, int max_temp_mem_MB) -> Tensor");
KP_OPERATOR(segment_reduce,
            "(Tensor data, Tensor offsets, int fold, bool cub, int max_temp_mem_MB) -> Tensor");
KP_OPERATOR(segment_spread, "(Tensor values, Tensor offsets, SymInt rows) -> Tensor");
KP_OPERATOR(csr_matvec,
            "(Tensor indptr, Tensor indices, Tensor data, Tensor x, int max_temp_mem_MB) -> Tensor");

KP_OPERATOR(csr_matvec_backward,
            "(Tensor grad, Tensor indptr, Tensor indices, Tensor data, Tensor x, bool for_data, bool for_x)"
            " -> (Tensor, Tensor)");

}  // namespace
}  // namespace kp::reductions
