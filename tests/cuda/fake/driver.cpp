// The CUDA driver's calls that Triton and torch use. build.py makes each of the others fail.
#include <cuda.h>

#include "devices.h"
#include "streams.h"

// A kernel belongs to the device that was current when it was loaded.
struct CUfunc_st {
  int device;
  std::string name;
};

namespace {

CUcontext context_of(long device) { return reinterpret_cast<CUcontext>(device + 1); }

CUresult launch_loaded(const char* library, CUfunction kernel, CUstream stream) {
  if (kernel->device != current_device) violation(kernel->name + " was loaded on another device");
  launch(library, kernel->name, stream);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "the fake driver lacks this call" : "invalid argument";
  return CUDA_SUCCESS;
}

// Devices and contexts

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = device_attribute(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  make_context(device);
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context(current_device) ? context_of(current_device) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) current_device = reinterpret_cast<long>(context) - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, current_device); }

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  *kernel = new CUfunc_st{current_device, name};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreadsPerBlock : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Triton's launcher asks this of each tensor that it passes to a kernel.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute attribute, CUdeviceptr pointer) {
  auto address = reinterpret_cast<const void*>(pointer);
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (home_of(address) == kPageable) return CUDA_ERROR_INVALID_VALUE;
  expect_on(current_device, address, "an argument of a Triton kernel");
  *static_cast<CUdeviceptr*>(result) = pointer;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* base,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*, const cuuint32_t*,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  if (reinterpret_cast<size_t>(base) % 16) return CUDA_ERROR_INVALID_VALUE;
  expect_on(current_device, base, "the tensor of a TMA descriptor");
  *map = {};
  return CUDA_SUCCESS;
}

// ATen launches the kernels that it compiles at run time with this call, and Triton uses the next.
CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return launch_loaded("aten", kernel, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* configuration, CUfunction kernel, void**, void**) {
  return launch_loaded("triton", kernel, configuration->hStream);
}

}  // extern "C"
