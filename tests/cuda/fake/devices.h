// The fake devices, their contexts and their memory.
#pragma once

#include <cstddef>
#include <string>

#include "log.h"

// Each device is an H100, as far as its limits go.
constexpr int kMajor = 9, kMinor = 0, kMultiprocessors = 132, kRegisters = 65536, kWarp = 32;
constexpr int kThreadsPerBlock = 1024, kThreadsPerMultiprocessor = 2048;
constexpr int kSharedBytes = 48 << 10, kSharedBytesOptIn = 227 << 10;
constexpr size_t kMemoryBytes = size_t{1} << 40;
constexpr int kCudaVersion = 13000;

// Where memory is, if it is on no device.
constexpr int kPinned = -1, kPageable = -2;

extern thread_local int current_device;

int device_count();
int device_attribute(int attribute);
void make_context(int device);
bool has_context(int device);

// Memory costs nothing until it is touched, so large models fit.
void* allocate(size_t size, int home);
void release(void* block);
void add_block(void* block, size_t size, int home);
bool remove_block(void* block);
bool can_pin(size_t size);

// The device of an address, or kPinned or kPageable.
int home_of(const void* address);
void expect_on(int device, const void* address, const std::string& what);

// Whether a copy of this size moves its bytes. Larger ones would touch the memory of large models.
inline bool moves_bytes(size_t size) { return is_logging && size <= (size_t{4} << 20); }
