#include "streams.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "devices.h"

namespace {

constexpr long kFirstHandle = 0x1000;  // lower handles name a default stream

struct Stream {
  int device = 0;
  Clock clock;
  long capture = 0;
};

struct Event {
  Clock clock;
  long capture = 0;
};

struct LateCopy {
  Clock clock;
  void* destination;
  std::string bytes;
};

auto& streams = *new std::map<long, Stream>;
auto& events = *new std::map<cudaEvent_t, Event>;
auto& late_copies = *new std::vector<LateCopy>;
auto& awaited = *new Clock;  // what the host has waited for
long next_handle = kFirstHandle, open_capture = 0;
bool is_busy = false;  // if so, work finishes only when the host waits for it
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local bool has_begun_capture = false;

Stream& stream_of(const void* handle) {
  long number = stream_number(handle);
  if (number < kFirstHandle) streams[number].device = number;
  return streams[number];
}

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

bool has_finished(const Clock& clock) {
  return !is_busy || std::all_of(clock.begin(), clock.end(),
                                 [](auto entry) { return awaited[entry.first] >= entry.second; });
}

void land_finished_copies() {
  for (auto& copy : std::exchange(late_copies, {})) {
    if (has_finished(copy.clock)) {
      std::memcpy(copy.destination, copy.bytes.data(), copy.bytes.size());
    } else {
      late_copies.push_back(copy);
    }
  }
}

void wait_for(const Clock& clock, const std::string& call) {
  Record("Wait").text("call", call);
  merge(awaited, clock);
  land_finished_copies();
}

}  // namespace

long stream_number(const void* handle) {
  long number = reinterpret_cast<long>(handle);
  return number < kFirstHandle ? current_device : number;
}

Record& enqueue(Record&& record, const void* handle, const std::string& name) {
  auto held = lock();
  Stream& stream = stream_of(handle);
  make_context(current_device);
  if (stream.device != current_device)
    violation(name + " is on a stream of another device than the current one");
  if (open_capture && !stream.capture) violation(name + " is outside the graph that is being captured");
  merge(stream.clock, awaited);
  ++stream.clock[stream_number(handle)];
  record.text("name", name).number("device", stream.device).number("stream", stream_number(handle));
  return record.clock(stream.clock);
}

void launch(const char* library, const std::string& name, const void* stream) {
  auto held = lock();
  enqueue(Record("Launch"), stream, name).text("library", library);
}

void deliver(const void* stream, void* destination, const void* source, size_t size) {
  auto held = lock();
  if (!moves_bytes(size) || is_capturing(stream)) return;
  if (is_busy && home_of(destination) == kPinned) {
    late_copies.push_back({stream_of(stream).clock, destination, {static_cast<const char*>(source), size}});
  } else {
    std::memmove(destination, source, size);
  }
}

bool is_capturing(const void* stream) {
  auto held = lock();
  return stream_of(stream).capture;
}

void forbid_in_capture(const std::string& call) {
  auto held = lock();
  // A thread can limit the ban to its own captures, as the watchdog of torch's NCCL groups does.
  const bool is_exempt = capture_mode == cudaStreamCaptureModeRelaxed ||
                         (capture_mode == cudaStreamCaptureModeThreadLocal && !has_begun_capture);
  if (open_capture && !is_exempt) violation(call + " during a capture");
}

void wait_for_stream(const void* stream, const std::string& call) {
  auto held = lock();
  if (is_capturing(stream)) violation(call + " on a stream that is being captured");
  wait_for(stream_of(stream).clock, call);
}

void wait_for_device(const std::string& call) {
  auto held = lock();
  forbid_in_capture(call);
  Clock all;
  for (auto& [number, stream] : streams) {
    if (stream.device == current_device) merge(all, stream.clock);
  }
  wait_for(all, call);
}

extern "C" {

void fake_set_busy(bool value) {
  auto held = lock();
  is_busy = value;
  land_finished_copies();
}

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  auto held = lock();
  streams[next_handle].device = current_device;
  *stream = reinterpret_cast<cudaStream_t>(next_handle++);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  auto held = lock();
  return has_finished(stream_of(stream).clock) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  wait_for_stream(stream, __func__);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  wait_for_device(__func__);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  auto held = lock();
  *event = reinterpret_cast<cudaEvent_t>(next_handle++);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  auto held = lock();
  events.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto held = lock();
  events[event] = {stream_of(stream).clock, stream_of(stream).capture};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  auto held = lock();
  Stream& stream = stream_of(handle);
  merge(stream.clock, events[event].clock);
  if (open_capture && events[event].capture == open_capture) stream.capture = open_capture;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto held = lock();
  forbid_in_capture(__func__);
  return has_finished(events[event].clock) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto held = lock();
  forbid_in_capture(__func__);
  wait_for(events[event].clock, __func__);
  return cudaSuccess;
}

// Nothing takes time here, so tuning finds every method equally fast.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

// Graphs, of which one can be captured at a time

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(capture_mode, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  auto held = lock();
  stream_of(stream).capture = open_capture = next_handle++;
  has_begun_capture = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t* graph) {
  auto held = lock();
  Clock joined = stream_of(origin).clock;
  for (auto& [number, stream] : streams) {
    if (stream.capture && joined[number] < stream.clock[number])
      violation("a capture ends with a stream unjoined");
    stream.capture = 0;
  }
  has_begun_capture = false;
  *graph = reinterpret_cast<cudaGraph_t>(std::exchange(open_capture, 0));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
  auto held = lock();
  if (id) *id = stream_of(stream).capture;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(stream_of(stream).capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// torch only asks in order to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  auto held = lock();
  enqueue(Record("Replay"), stream, __func__);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"
