#include "common/gpu.cuh"

#include <mutex>

namespace kp::gpu {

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
        device.multiProcessorCount, device.warpSize, device.maxThreadsPerMultiProcessor,
        static_cast<int>(greater(device.sharedMemPerBlock, device.sharedMemPerBlockOptin)),
        device.l2CacheSize};
  });
  return infos[stream.device];
}

}  // namespace kp::gpu
