#include "common/binding.h"

#include "packing/packing.h"

namespace kp::packing {
namespace {

void check_starts(const Tensor& inputs, const Tensor& first_idxs, Dim& segments) {
  check_shape(first_idxs, "first_idxs", {segments});
  check_dtype(first_idxs, "first_idxs", {DType::Int64});
  check_same_device({{"inputs", inputs}, {"first_idxs", first_idxs}});
}

// Allocates the output, whose shape is `leading` followed by the shape of a row, and gives a row's bytes.
std::pair<Tensor, int64_t> allocate(const Tensor& inputs, std::vector<int64_t> leading, Sizes row) {
  int64_t row_bytes = inputs.element_size();
  for (int64_t size : row) {
    leading.push_back(size);
    row_bytes *= size;
  }
  return {empty(inputs, leading), row_bytes};
}

Tensor packed_to_padded(const Tensor& inputs, const Tensor& first_idxs, int64_t max_size, bool truncate) {
  Dim segments("N"), rows("F");
  check_starts(inputs, first_idxs, segments);
  check_shape(inputs, "inputs", {rows}, Rank::IgnoreLast);
  KP_CHECK(max_size >= 0, "max_size must not be negative, got ", max_size);

  const Tensor packed = contiguous(inputs), starts = contiguous(first_idxs);
  const auto [padded, row_bytes] = allocate(inputs, {*segments, max_size}, sizes_of(inputs).subspan(1));
  const Batch batch{input_data<int64_t>(starts), *segments, *rows, max_size, row_bytes, truncate};
  KP_RUN(inputs, pad, batch, input_data(packed), output_data(padded));
  return padded;
}

Tensor padded_to_packed(const Tensor& inputs, const Tensor& first_idxs, int64_t num_inputs, bool truncate) {
  Dim segments("N"), max_size("M");
  check_starts(inputs, first_idxs, segments);
  check_shape(inputs, "inputs", {segments, max_size}, Rank::IgnoreLast);
  KP_CHECK(num_inputs >= 0, "num_inputs must not be negative, got ", num_inputs);

  const Tensor padded = contiguous(inputs), starts = contiguous(first_idxs);
  const auto [packed, row_bytes] = allocate(inputs, {num_inputs}, sizes_of(inputs).subspan(2));
  const Batch batch{input_data<int64_t>(starts), *segments, num_inputs, *max_size, row_bytes, truncate};
  KP_RUN(inputs, unpad, batch, input_data(padded), output_data(packed));
  return packed;
}

KP_OPERATOR(packed_to_padded, "(Tensor inputs, Tensor first_idxs, SymInt max_size, bool truncate) -> Tensor");
KP_OPERATOR(padded_to_packed,
            "(Tensor inputs, Tensor first_idxs, SymInt num_inputs, bool truncate) -> Tensor");

}  // namespace
}  // namespace kp::packing
