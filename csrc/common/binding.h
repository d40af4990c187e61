// For a family's binding.cpp, the only file that sees torch: check, allocate, launch, register.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "common/shape.h"
#include "common/types.h"
#include "common/workspace.h"

namespace kp {

using torch::stable::Tensor;

// ---- Reading tensors

DType dtype_of(const Tensor& tensor);

inline Sizes sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

// Untyped unless asked otherwise; the caller has checked the dtype.
template <class T = void>
const T* input_data(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T = void>
const T* input_data(const std::optional<Tensor>& tensor) {
  return tensor ? input_data<T>(*tensor) : nullptr;
}

template <class T = void>
T* output_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// ---- Checks

//   Dim n("N");
//   check_shape(points, "points", {n, Dim("P"), 3});
inline void check_shape(const Tensor& tensor, const char* name, std::initializer_list<DimExpr> expected,
                        Rank rank = Rank::Exact) {
  check_sizes(sizes_of(tensor), name, expected, rank);
}

// A member of a group check. An absent optional tensor is left out.
struct Named {
  const char* name;
  const Tensor* tensor;

  Named(const char* name, const Tensor& tensor) : name(name), tensor(&tensor) {}
  Named(const char* name, const std::optional<Tensor>& tensor)
      : name(name), tensor(tensor ? &*tensor : nullptr) {}
};

void check_cuda(const Tensor& tensor, const char* name);
void check_contiguous(const Tensor& tensor, const char* name);
DType check_dtype(const Tensor& tensor, const char* name, std::initializer_list<DType> allowed);
void check_same_dtype(std::initializer_list<Named> group);
void check_same_device(std::initializer_list<Named> group);

inline DType check_floating(const Tensor& tensor, const char* name) {
  return check_dtype(tensor, name, {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64});
}

// Allows any real dtype, and gives the one in which to read it: bool as bytes, and int8 and int16, which are
// too rare for kernels of their own, as int32.
inline DType check_number(const Tensor& tensor, const char* name) {
  using enum DType;
  const DType dtype = check_dtype(
      tensor, name, {Float16, BFloat16, Float32, Float64, Bool, UInt8, Int8, Int16, Int32, Int64});
  return dtype == Bool ? UInt8 : dtype == Int8 || dtype == Int16 ? Int32 : dtype;
}

// ---- Allocation, through torch's allocator: contiguous, on the device of `like`, by default of its dtype

Tensor empty(const Tensor& like, Sizes sizes, std::optional<DType> dtype = std::nullopt);

inline Tensor empty(const Tensor& like, std::initializer_list<int64_t> sizes,
                    std::optional<DType> dtype = std::nullopt) {
  return empty(like, Sizes(sizes), dtype);
}

Tensor zeros(const Tensor& like, std::initializer_list<int64_t> sizes,
             std::optional<DType> dtype = std::nullopt);

// These return the tensor itself when it is already contiguous (and of that dtype).
Tensor contiguous(const Tensor& tensor);
std::optional<Tensor> contiguous(const std::optional<Tensor>& tensor);
Tensor contiguous_as(const Tensor& tensor, DType dtype);

// The same for a dtype from check_number, under which a bool tensor needs no copy.
inline Tensor readable_as(const Tensor& tensor, DType dtype) {
  return dtype == DType::UInt8 ? contiguous(tensor) : contiguous_as(tensor, dtype);
}

// Calls kernel(Workspace&) to measure, allocates, and calls it again to work.
template <class Kernel>
void with_workspace(const Tensor& like, int64_t max_temp_mem_MB, const Kernel& kernel) {
  Workspace measure;
  kernel(measure);
  const int64_t bytes = measure.bytes_to_allocate(max_temp_mem_MB);
  if (bytes == 0) {
    Workspace none(nullptr, 0);
    kernel(none);
    return;
  }
  const Tensor memory = empty(like, {bytes}, DType::UInt8);
  Workspace workspace(output_data(memory), bytes);
  kernel(workspace);
}

// ---- Launching

// Makes a tensor's GPU the current one while it lives, and gives torch's current stream there.
class GpuScope {
 public:
  explicit GpuScope(const Tensor& tensor);
  GpuScope(const GpuScope&) = delete;
  ~GpuScope();
  Stream stream() const { return stream_; }

 private:
  Stream stream_;
  DeviceGuardHandle guard_ = nullptr;
};

struct Registration {
  Registration(const char* name, const char* signature, void (*boxed)(StableIValue*, uint64_t, uint64_t));
};

}  // namespace kp

// Calls kernel_cpu(...) or kernel_gpu(..., stream), according to the tensor's device.
#if KP_WITH_GPU
#define KP_RUN(tensor, kernel, ...) \
  ((tensor).is_cpu() ? kernel##_cpu(__VA_ARGS__) : kernel##_gpu(__VA_ARGS__, ::kp::GpuScope(tensor).stream()))
#else
#define KP_RUN(tensor, kernel, ...) kernel##_cpu(__VA_ARGS__)
#endif

// The same, unless `cub` is set: then kernel_cub(..., stream). The caller has checked that CUB can serve.
#if KP_WITH_CUB
#define KP_RUN_OR_CUB(cub, tensor, kernel, ...) \
  ((cub) ? kernel##_cub(__VA_ARGS__, ::kp::GpuScope(tensor).stream()) : KP_RUN(tensor, kernel, __VA_ARGS__))
#else
#define KP_RUN_OR_CUB(cub, tensor, kernel, ...) KP_RUN(tensor, kernel, __VA_ARGS__)
#endif

// Defines torch.ops.kernels_py.<function> for the CPU and, if this build has one, the GPU. Schema types map
// to Tensor, int64_t (int and SymInt), double (float), bool, std::optional, std::vector and std::tuple.
#define KP_OPERATOR(function, signature) \
  static const ::kp::Registration function##_registration(#function, signature, TORCH_BOX(&function))
