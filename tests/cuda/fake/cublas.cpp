// cuBLAS's products. Each declares its arguments only as far as the last that it reads.
#include "devices.h"
#include "streams.h"

namespace {

struct Handle {
  int device;
  void* stream = nullptr;
  int math_mode = 0;
};

using Pointer = const void*;
using Stride = long long;
constexpr int kSuccess = 0;

int product(const std::string& name, Handle* handle, std::initializer_list<Pointer> operands) {
  if (handle->device != current_device) violation(name + " has the handle of another device");
  for (Pointer operand : operands) expect_on(current_device, operand, "an operand of " + name);
  launch("cublas", name, handle->stream);
  return kSuccess;
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  forbid_in_capture(__func__);
  *handle = new Handle{current_device};
  return kSuccess;
}

int cublasDestroy_v2(Handle* handle) {
  delete handle;
  return kSuccess;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  return kSuccess;
}

int cublasSetMathMode(Handle* handle, int mode) {
  handle->math_mode = mode;
  return kSuccess;
}

int cublasGetMathMode(Handle* handle, int* mode) {
  *mode = handle->math_mode;
  return kSuccess;
}

int cublasGetPointerMode_v2(Handle*, int* mode) {
  *mode = 0;
  return kSuccess;
}

int cublasSetPointerMode_v2() { return kSuccess; }
int cublasSetWorkspace_v2() { return kSuccess; }
int cublasSetSmCountTarget() { return kSuccess; }

int cublasGemmEx(Handle* handle, int, int, int, int, int, Pointer, Pointer a, int, int, Pointer b, int, int,
                 Pointer, Pointer c) {
  return product(__func__, handle, {a, b, c});
}

int cublasGemmStridedBatchedEx(Handle* handle, int, int, int, int, int, Pointer, Pointer a, int, int, Stride,
                               Pointer b, int, int, Stride, Pointer, Pointer c) {
  return product(__func__, handle, {a, b, c});
}

#define PRODUCTS_OF(T)                                                                                     \
  int cublas##T##gemm_v2(Handle* handle, int, int, int, int, int, Pointer, Pointer a, int, Pointer b, int, \
                         Pointer, Pointer c) {                                                             \
    return product(__func__, handle, {a, b, c});                                                           \
  }                                                                                                        \
  int cublas##T##gemmStridedBatched(Handle* handle, int, int, int, int, int, Pointer, Pointer a, int,      \
                                    Stride, Pointer b, int, Stride, Pointer, Pointer c) {                  \
    return product(__func__, handle, {a, b, c});                                                           \
  }                                                                                                        \
  int cublas##T##gemv_v2(Handle* handle, int, int, int, Pointer, Pointer a, int, Pointer x, int, Pointer,  \
                         Pointer y) {                                                                      \
    return product(__func__, handle, {a, x, y});                                                           \
  }                                                                                                        \
  int cublas##T##dot_v2(Handle* handle, int, Pointer x, int, Pointer y) {                                  \
    return product(__func__, handle, {x, y});                                                              \
  }

PRODUCTS_OF(S)
PRODUCTS_OF(D)

}  // extern "C"
