#include "log.h"

namespace {

// These are never destroyed, since torch still calls CUDA while the process exits.
std::string& unread() {
  static auto* lines = new std::string;
  return *lines;
}

std::string quoted(const std::string& text) { return '"' + text + '"'; }

}  // namespace

bool is_logging = true;

std::unique_lock<std::recursive_mutex> lock() {
  static auto* mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

Record::Record(const char* type) {
  if (is_logging) line_ = "{\"type\":" + quoted(type);
}

Record::~Record() {
  if (!is_logging) return;
  auto held = lock();
  unread() += line_ + "}\n";
}

Record& Record::number(const char* key, long value) {
  if (is_logging) line_ += "," + quoted(key) + ":" + std::to_string(value);
  return *this;
}

Record& Record::address(const char* key, const void* value) {
  return number(key, reinterpret_cast<long>(value));
}

Record& Record::text(const char* key, const std::string& value) {
  if (is_logging) line_ += "," + quoted(key) + ":" + quoted(value);
  return *this;
}

Record& Record::clock(const Clock& value) {
  if (!is_logging) return *this;
  std::string pairs;
  for (auto [stream, count] : value) {
    pairs += (pairs.empty() ? "" : ",") + quoted(std::to_string(stream)) + ":" + std::to_string(count);
  }
  line_ += ",\"clock\":{" + pairs + "}";
  return *this;
}

void violation(const std::string& problem) { Record("Violation").text("problem", problem); }

extern "C" void fake_set_logging(bool value) { is_logging = value; }

// Returns the lines since the last call. They stay valid until the next.
extern "C" const char* fake_read_log() {
  static std::string lines;
  auto held = lock();
  lines.swap(unread());
  unread().clear();
  return lines.c_str();
}
