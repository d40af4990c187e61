#include "common/binding.h"

#include "histogram/histogram.h"

namespace kp::histogram {
namespace {

int check_bins(int64_t bins) {
  KP_CHECK(1 <= bins && bins <= kMaxBins, "the number of bins must be from 1 to ", kMaxBins, ", got ", bins);
  return bins;
}

Tensor fill(const Tensor& x, const std::optional<Tensor>& weights, Edges edges, bool cub,
            int64_t max_temp_mem_MB) {
  check_same_device({{"x", x}, {"weights", weights}});
  KP_CHECK(!cub || (KP_WITH_CUB && !x.is_cpu() && !weights && edges.even && x.numel() > 0),
           "CUB cannot serve this call");
  const DType dtype = check_number(x, "x");
  DType weight_dtype = DType::Int64;
  std::optional<Tensor> factors;
  if (weights) {
    KP_CHECK(weights->sizes().equals(x.sizes()), "weights must have the shape of x");
    const DType given = check_number(*weights, "weights");
    if (is_floating(given)) weight_dtype = given == DType::Float64 ? given : DType::Float32;
    factors = contiguous_as(*weights, weight_dtype);
  }

  const Tensor input = readable_as(x, dtype);
  const Tensor totals = empty(x, {edges.bins}, is_floating(weight_dtype) ? DType::Float64 : DType::Int64);
  const Problem problem{dtype, input_data(input),  x.numel(), weight_dtype, input_data(factors),
                        edges, output_data(totals)};
  with_workspace(x, max_temp_mem_MB,
                 [&](Workspace& workspace) { KP_RUN_OR_CUB(cub, x, fill_histogram, problem, workspace); });
  return totals;
}

std::tuple<Tensor, Tensor> histogram_even(const Tensor& x, const std::optional<Tensor>& weights, int64_t bins,
                                          double low, double high, bool cub, int64_t max_temp_mem_MB) {
  const DType dtype = is_floating(dtype_of(x)) ? dtype_of(x) : DType::Float64;
  const Tensor edges = empty(x, {check_bins(bins) + 1}, dtype);
  return {fill(x, weights, {output_data(edges), dtype, int(bins), true, low, high}, cub, max_temp_mem_MB),
          edges};
}

// Edges that decrease are the caller's to refuse. They cannot lead the kernels out of bounds.
Tensor histogram_by_edges(const Tensor& x, const std::optional<Tensor>& weights, const Tensor& bins,
                          int64_t max_temp_mem_MB) {
  Dim count("B");
  check_shape(bins, "bins", {count + 1});
  check_same_device({{"x", x}, {"bins", bins}});
  const DType dtype = check_floating(bins, "bins");
  const Tensor edges = contiguous(bins);
  return fill(x, weights, {const_cast<void*>(input_data(edges)), dtype, check_bins(*count), false, 0, 0},
              false, max_temp_mem_MB);
}

KP_OPERATOR(histogram_even,
            "(Tensor x, Tensor? weights, SymInt bins, float low, float high, bool cub, int max_temp_mem_MB)"
            " -> (Tensor, Tensor)");
KP_OPERATOR(histogram_by_edges, "(Tensor x, Tensor? weights, Tensor bins, int max_temp_mem_MB) -> Tensor");

}  // namespace
}  // namespace kp::histogram
