// The log of what the program has asked of CUDA, as lines of JSON. records.py has a class for each type.
#pragma once

#include <map>
#include <mutex>
#include <string>

// For each stream, how many of its operations are known to come first: a vector clock.
using Clock = std::map<long, long>;

// Autograd and NCCL's watchdog call from threads of their own, so every entry point holds this lock.
std::unique_lock<std::recursive_mutex> lock();

// While this is false, nothing is logged and no bytes move, so that the host's own time can be measured.
extern bool is_logging;

// One line, which is written when the object dies.
class Record {
 public:
  explicit Record(const char* type);
  ~Record();
  Record& number(const char* key, long value);
  Record& address(const char* key, const void* value);
  Record& text(const char* key, const std::string& value);
  Record& clock(const Clock& value);

 private:
  std::string line_;
};

// Logs a call that a real GPU would refuse, or that would give wrong results there.
void violation(const std::string& problem);
