// The CUDA runtime's calls for devices, memory and ATen's kernels. Those for streams are in streams.cpp.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "devices.h"
#include "streams.h"

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

thread_local Configuration pushed;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

// Libraries register their kernels while they load, which can be before this one's globals are made.
std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t launch_aten(const void* kernel, const void* stream) {
  auto held = lock();
  const char* name = kernel_names()[kernel];
  launch("aten", name ? name : "unregistered", stream);
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

// Since CUDA 12 this makes a context, which takes memory on that device.
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  make_context(current_device = device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "Fake GPU");
  properties->major = kMajor;
  properties->minor = kMinor;
  properties->pciBusID = device;
  properties->totalGlobalMem = kMemoryBytes;
  properties->l2CacheSize = 50 << 20;
  properties->warpSize = kWarp;
  properties->multiProcessorCount = kMultiprocessors;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->maxThreadsPerBlock = kThreadsPerBlock;
  properties->maxThreadsPerMultiProcessor = kThreadsPerMultiprocessor;
  properties->regsPerBlock = properties->regsPerMultiprocessor = kRegisters;
  properties->sharedMemPerBlock = kSharedBytes;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = kSharedBytesOptIn;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] = axis < 2 ? kThreadsPerBlock : 64;
    properties->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** block, size_t size) {
  forbid_in_capture(__func__);
  *block = allocate(size, current_device);
  return *block || !size ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void** block, size_t size, unsigned) {
  forbid_in_capture(__func__);
  *block = can_pin(size) ? allocate(size, kPinned) : nullptr;
  return *block || !size ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* block) {
  if (block) wait_for_device(__func__);
  release(block);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) { return cudaFree(block); }

cudaError_t cudaHostRegister(void* block, size_t size, unsigned) {
  forbid_in_capture(__func__);
  if (size == 0) return fail(cudaErrorInvalidValue);
  if (home_of(block) != kPageable) return fail(cudaErrorHostMemoryAlreadyRegistered);
  if (!can_pin(size)) return fail(cudaErrorMemoryAllocation);
  add_block(block, size, kPinned);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* block) {
  make_context(current_device);
  return remove_block(block) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  int home = home_of(address);
  *attributes = {};
  if (home == kPinned) attributes->type = cudaMemoryTypeHost;
  if (home >= 0) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = home;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  auto held = lock();
  int from = home_of(source), to = home_of(destination);
  enqueue(Record("Copy"), stream, __func__)
      .address("destination", destination)
      .number("size", size)
      .number("source_home", from)
      .number("destination_home", to);
  if (to == kPageable) {
    wait_for_stream(stream, "a copy to pageable memory");  // it returns only when the bytes are there
  }
  deliver(stream, destination, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(destination, source, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* destination, int, const void* source, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(destination, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t stream) {
  launch("aten", __func__, stream);
  if (moves_bytes(size) && !is_capturing(stream)) std::memset(destination, value, size);
  return cudaSuccess;
}

// Kernels. nvcc emits the calls whose names start with underscores.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_aten(kernel, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_aten(kernel, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* kernel, void**) {
  return launch_aten(kernel, configuration->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kThreadsPerBlock;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 10 * kMajor + kMinor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

}  // extern "C"
