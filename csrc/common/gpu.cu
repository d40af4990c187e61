#include "common/gpu.cuh"

#include <mutex>

namespace kp::gpu {
namespace {

#if defined(__HIP__)
bool chains_launches() { return false; }
#else
__global__ void probe() {}

// Code for an older GPU has no wait in it, wherever it runs; and graphs hold such launches from CUDA 12.3 on.
bool chains_launches() {
  cudaFuncAttributes built;
  int driver;
  check(cudaFuncGetAttributes(&built, probe));
  check(cudaDriverGetVersion(&driver));
  return built.ptxVersion >= 90 && lesser(driver, CUDART_VERSION) >= 12030;
}
#endif

}  // namespace

const DeviceInfo& device_info(Stream stream) {
  constexpr int kMaxDevices = 128;  // torch keeps a device index in a signed byte
  static DeviceInfo infos[kMaxDevices];
  static std::once_flag asked[kMaxDevices];
  std::call_once(asked[stream.device], [&] {
#if defined(__HIP__)
    hipDeviceProp_t device;
#else
    cudaDeviceProp device;
#endif
    check(KP_GPU(GetDeviceProperties)(&device, stream.device));
    infos[stream.device] = {
        device.multiProcessorCount,
        device.warpSize,
        device.maxThreadsPerMultiProcessor,
        static_cast<int>(greater(device.sharedMemPerBlock, device.sharedMemPerBlockOptin)),
        device.l2CacheSize,
        chains_launches()};
  });
  return infos[stream.device];
}

}  // namespace kp::gpu
