// Streams, events and graph capture: what is ordered after what, and what has finished.
#pragma once

#include "log.h"

// A stream's number is its handle. A default stream has none, and takes its device's index.
long stream_number(const void* handle);

// Puts an operation on a stream of the current device, and fills in the fields that all operations have.
Record& enqueue(Record&& record, const void* stream, const std::string& name);

// Logs a kernel. `library` is "aten", "cublas" or "triton".
void launch(const char* library, const std::string& name, const void* stream);

// Moves the bytes of the copy that was last put on the stream: at once, or on a busy device when it finishes.
void deliver(const void* stream, void* destination, const void* source, size_t size);

bool is_capturing(const void* stream);
void forbid_in_capture(const std::string& call);
void wait_for_stream(const void* stream, const std::string& call);
void wait_for_device(const std::string& call);
