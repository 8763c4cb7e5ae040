// NCCL's calls. They are logged, and nothing travels between processes.
//
// A rank gets its own values back from a collective. That is enough for DDP's comparison of its ranks'
// shapes.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstring>

#include "devices.h"
#include "streams.h"

// These are as in nccl.h, which needs headers that torch's wheel does not bring.
enum ncclResult_t { ncclSuccess = 0, ncclInvalidUsage = 5 };
enum ncclDataType_t {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16
};
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t;
using ncclRedOp_t = int;
using ncclComm_t = struct ncclComm*;

struct ncclComm {
  long id;  // the same on all its ranks
  int rank, size, device;
};

namespace {

constexpr int kNoPeer = -1;

size_t bytes_of(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2 * count;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4 * count;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8 * count;
    default: return count;
  }
}

// `peer` is the other rank of a send or a receive, or the root of a broadcast.
ncclResult_t message(const std::string& name, const void* source, const void* destination, size_t count,
                     ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  auto held = lock();
  for (const void* buffer : {source, destination}) {
    if (buffer && count) expect_on(comm->device, buffer, "a buffer of " + name);
  }
  int before = current_device;
  current_device = comm->device;  // NCCL switches to it by itself
  enqueue(Record("Message"), stream, name)
      .number("communicator", comm->id)
      .number("rank", comm->rank)
      .number("ranks", comm->size)
      .number("peer", peer)
      .number("dtype", type)
      .number("size", bytes_of(count, type))
      .address("destination", destination);
  current_device = before;
  return ncclSuccess;
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* unique) {
  static long made = 0;
  auto held = lock();
  long id = (long{getpid()} << 20) + made++;
  *unique = {};
  std::memcpy(unique->internal, &id, sizeof id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId unique, int rank,
                                    ncclConfig_t*) {
  *comm = new ncclComm{0, rank, size, current_device};
  std::memcpy(&(*comm)->id, unique.internal, sizeof(long));
  return ncclSuccess;
}

// The size of the new communicator could only be learned from the other ranks.
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*) { return ncclInvalidUsage; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

// Messages

ncclResult_t ncclAllReduce(const void* source, void* destination, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  deliver(stream, destination, source, bytes_of(count, type));
  return message("all_reduce", source, destination, count, type, kNoPeer, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* source, void* destination, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  size_t size = bytes_of(count, type);
  deliver(stream, destination, static_cast<const char*>(source) + comm->rank * size, size);
  return message("reduce_scatter", source, destination, count, type, kNoPeer, comm, stream);
}

ncclResult_t ncclAllGather(const void* source, void* destination, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t size = bytes_of(count, type);
  for (int rank = 0; rank < comm->size; ++rank) {
    deliver(stream, static_cast<char*>(destination) + rank * size, source, size);
  }
  return message("all_gather", source, destination, count, type, kNoPeer, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* source, void* destination, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  deliver(stream, destination, source, comm->size * bytes_of(count, type));
  return message("all_to_all", source, destination, count, type, kNoPeer, comm, stream);
}

ncclResult_t ncclBroadcast(const void* source, void* destination, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return message("broadcast", source, destination, count, type, root, comm, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message("send", source, nullptr, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* destination, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message("receive", nullptr, destination, count, type, peer, comm, stream);
}

}  // extern "C"
