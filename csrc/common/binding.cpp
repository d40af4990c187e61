// Everything that common/ asks of torch. It is one file because each one that includes torch costs seconds.
#include "common/binding.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <exception>
#include <string>

#include "common/cpu.h"

// Weak, because a CPU build of torch, which can both build and load the GPU wheel, does not have it.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t, void**);

// Read by the Python package: "cpu", "cuda" or "rocm".
extern "C" __attribute__((visibility("default"))) const char* kernels_py_accelerator() {
  return KP_ACCELERATOR;
}

namespace kp {
namespace {

struct DTypeInfo {
  const char* name;
  int32_t code;
};

// In the order of DType, followed by dtypes that only messages name.
const DTypeInfo kDTypes[] = {
    {"bool", aoti_torch_dtype_bool()},
    {"uint8", aoti_torch_dtype_uint8()},
    {"int8", aoti_torch_dtype_int8()},
    {"int16", aoti_torch_dtype_int16()},
    {"int32", aoti_torch_dtype_int32()},
    {"int64", aoti_torch_dtype_int64()},
    {"float16", aoti_torch_dtype_float16()},
    {"bfloat16", aoti_torch_dtype_bfloat16()},
    {"float32", aoti_torch_dtype_float32()},
    {"float64", aoti_torch_dtype_float64()},
    {"unsupported", -1},
    {"uint16", aoti_torch_dtype_uint16()},
    {"uint32", aoti_torch_dtype_uint32()},
    {"uint64", aoti_torch_dtype_uint64()},
    {"complex64", aoti_torch_dtype_complex64()},
    {"complex128", aoti_torch_dtype_complex128()},
};

int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

const char* dtype_name(const Tensor& tensor) {
  for (const DTypeInfo& info : kDTypes) {
    if (info.code == dtype_code(tensor)) return info.name;
  }
  return name_of(DType::Other);
}

struct Device {
  int32_t type, index;
  bool operator==(const Device&) const = default;
};

Device device_of(const Tensor& tensor) {
  Device device{0, tensor.get_device_index()};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  return device;
}

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another device";
}

std::string show(Sizes sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

template <class Property>
void check_same(std::initializer_list<Named> group, const char* what, Property property) {
  const Named* first = nullptr;
  for (const Named& member : group) {
    if (!member.tensor) continue;
    if (!first) first = &member;
    if (first == &member || property(*member.tensor) == property(*first->tensor)) continue;
    std::string listing;
    for (const auto& [name, tensor] : group) {
      if (!tensor) continue;
      listing += std::string(listing.empty() ? "" : "; ") + name + " is " + show(sizes_of(*tensor)) + " " +
                 dtype_name(*tensor) + " on " + device_name(*tensor);
    }
    fail_argument({member.name, " must have the same ", what, " as ", first->name, ": ", listing.c_str()});
  }
}

// Filling a fresh CPU tensor costs more in page faults than in copying, unless its pages are huge ones.
void prefer_huge_pages(void* memory, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(memory);
  const int64_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (end - begin >= 2 * kHugePage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

Tensor copy_of(const Tensor& tensor, std::optional<DType> dtype) {
  Tensor copy = empty(tensor, sizes_of(tensor), dtype);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), /*non_blocking=*/0));
  return copy;
}

}  // namespace

const char* name_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }

DType dtype_of(const Tensor& tensor) {
  const int32_t code = dtype_code(tensor);
  int index = 0;
  while (index < static_cast<int>(DType::Other) && kDTypes[index].code != code) ++index;
  return static_cast<DType>(index);
}

void check_cuda(const Tensor& tensor, const char* name) {
  KP_CHECK(tensor.is_cuda(), name, " must be on a CUDA device, but is on ", device_name(tensor).c_str());
}

void check_contiguous(const Tensor& tensor, const char* name) {
  KP_CHECK(tensor.is_contiguous(), name, " must be contiguous");
}

DType check_dtype(const Tensor& tensor, const char* name, std::initializer_list<DType> allowed) {
  const DType dtype = dtype_of(tensor);
  for (DType candidate : allowed) {
    if (candidate == dtype) return dtype;
  }
  std::string names;
  for (DType candidate : allowed) names += std::string(names.empty() ? "" : " or ") + name_of(candidate);
  fail_argument({name, " has dtype ", dtype_name(tensor), ", expected ", names.c_str()});
}

void check_same_dtype(std::initializer_list<Named> group) { check_same(group, "dtype", dtype_code); }
void check_same_device(std::initializer_list<Named> group) { check_same(group, "device", device_of); }

Tensor empty(const Tensor& like, Sizes sizes, std::optional<DType> dtype) {
  const int32_t code = dtype ? kDTypes[static_cast<int>(*dtype)].code : dtype_code(like);
  int64_t bytes = aoti_torch_dtype_element_size(code);
  for (int64_t size : sizes) {
    KP_CHECK(size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes), "no tensor can have shape ",
             show(sizes).c_str());
  }
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) strides[i - 1] = strides[i] * greater<int64_t>(sizes[i], 1);
  const Device device = device_of(like);
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), code, device.type, device.index,
                               &handle)) {
    fail_allocation(
        {"out of memory on ", device_name(like).c_str(), ": tried to allocate ", bytes, " bytes"});
  }
  Tensor tensor(handle);
  if (like.is_cpu()) prefer_huge_pages(output_data(tensor), bytes);
  return tensor;
}

Tensor zeros(const Tensor& like, std::initializer_list<int64_t> sizes, std::optional<DType> dtype) {
  Tensor tensor = empty(like, sizes, dtype);
  TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.get()));
  return tensor;
}

Tensor contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copy_of(tensor, std::nullopt);
}

std::optional<Tensor> contiguous(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(contiguous(*tensor)) : std::nullopt;
}

Tensor contiguous_as(const Tensor& tensor, DType dtype) {
  return dtype_of(tensor) == dtype ? contiguous(tensor) : copy_of(tensor, dtype);
}

GpuScope::GpuScope(const Tensor& tensor) : stream_{nullptr, tensor.get_device_index()} {
  if (!aoti_torch_get_current_cuda_stream) fail_runtime({"this build of torch has no GPU support"});
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(stream_.device, &stream_.handle));
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_device_guard(stream_.device, &guard_));
}

GpuScope::~GpuScope() { aoti_torch_delete_device_guard(guard_); }

Registration::Registration(const char* name, const char* signature,
                           void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
  using Library = torch::stable::detail::StableLibrary;
  static Library schemas(Library::Kind::FRAGMENT, "kernels_py", nullptr, __FILE__, __LINE__);
  schemas.def((std::string(name) + signature).c_str());
  static Library cpu(Library::Kind::IMPL, "kernels_py", "CPU", __FILE__, __LINE__);
  cpu.impl(name, boxed);
#if KP_WITH_GPU
  static Library gpu(Library::Kind::IMPL, "kernels_py", "CUDA", __FILE__, __LINE__);
  gpu.impl(name, boxed);
#endif
}

int thread_count() {
  uint32_t count;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&count));
  return count;
}

int thread_index() {
  uint32_t index;
  TORCH_ERROR_CODE_CHECK(torch_get_thread_idx(&index));
  return index;
}

void parallel_for(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, const void*),
                  const void* context) {
  if (count <= 0) return;
  // torch's C interface would swallow an exception, so the first one is carried around it.
  struct Job {
    decltype(body) run;
    const void* context;
    bool failed = false;
    std::exception_ptr error = nullptr;
  } job{body, context};
  const auto share = [](int64_t begin, int64_t end, void* opaque) {
    Job& job = *static_cast<Job*>(opaque);
    try {
      job.run(begin, end, job.context);
    } catch (...) {
      if (!__atomic_exchange_n(&job.failed, true, __ATOMIC_RELAXED)) job.error = std::current_exception();
    }
  };
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, greater<int64_t>(grain, 1), share, &job));
  if (job.error) std::rethrow_exception(job.error);
}

bool has_avx2() {
  static const bool usable = [] {
    const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
    if (limit && std::strcmp(limit, "default") == 0) return false;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  }();
  return usable;
}

}  // namespace kp
