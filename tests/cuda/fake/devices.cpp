#include "devices.h"

#include <cuda.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#include "log.h"

namespace {

struct Block {
  size_t size;
  int home;
};

auto& blocks = *new std::map<const char*, Block>;
unsigned contexts = 0;  // a bit for each device
size_t pinned_bytes = 0, pinned_limit = SIZE_MAX;

}  // namespace

thread_local int current_device = 0;

int device_count() {
  const char* count = std::getenv("FAKE_CUDA_DEVICES");
  return count ? std::atoi(count) : 1;
}

// The runtime and the driver number their attributes alike.
int device_attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kMajor;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return kMinor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return kMultiprocessors;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return kWarp;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return kThreadsPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kSharedBytesOptIn;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kSharedBytesOptIn + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return kRegisters;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return UINT16_MAX;
    default: return 0;
  }
}

void make_context(int device) {
  auto held = lock();
  contexts |= 1u << device;
}

bool has_context(int device) {
  auto held = lock();
  return contexts >> device & 1;
}

void* allocate(size_t size, int home) {
  if (size == 0) return nullptr;
  void* block =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  add_block(block, size, home);
  return block;
}

void release(void* block) {
  auto held = lock();
  auto found = blocks.find(static_cast<char*>(block));
  if (found == blocks.end()) return;
  munmap(block, found->second.size);
  remove_block(block);
}

void add_block(void* block, size_t size, int home) {
  auto held = lock();
  make_context(current_device);
  blocks[static_cast<char*>(block)] = {size, home};
  if (home == kPinned) pinned_bytes += size;
}

bool remove_block(void* block) {
  auto held = lock();
  auto found = blocks.find(static_cast<char*>(block));
  if (found == blocks.end()) return false;
  if (found->second.home == kPinned) pinned_bytes -= found->second.size;
  blocks.erase(found);
  return true;
}

bool can_pin(size_t size) {
  auto held = lock();
  return pinned_bytes + size <= pinned_limit;
}

int home_of(const void* address) {
  auto held = lock();
  auto byte = static_cast<const char*>(address);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return kPageable;
  auto [start, block] = *std::prev(after);
  return byte < start + block.size ? block.home : kPageable;
}

void expect_on(int device, const void* address, const std::string& what) {
  if (home_of(address) != device) violation(what + " is not on device " + std::to_string(device));
}

extern "C" {
bool fake_has_context(int device) { return has_context(device); }
size_t fake_pinned_bytes() { return pinned_bytes; }
void fake_limit_pinned_bytes(size_t limit) { pinned_limit = limit; }
}
