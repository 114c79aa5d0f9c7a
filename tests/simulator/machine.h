// What all parts of the simulator share. One lock guards all of a process's state: it is taken on entry to a CUDA or
// NCCL call, and given up only to sleep. That state is never destroyed, because threads use it until the process ends.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/file_descriptor.h"
#include "tests/simulator/simulator.h"

namespace meshcomm::simulator {

using internal::FileDescriptor;

[[noreturn]] void report_violation(const std::string& cause);

template <class... Parts>
[[noreturn]] void violation(const Parts&... parts) {
  report_violation(absl::StrCat(parts...));
}

// How another process finds a memory file, for as long as its maker keeps it open. It has no name to leave behind.
struct FileAddress {
  pid_t process;
  int descriptor;
  uint64_t nonce;
};
FileAddress create_memory_file(int64_t bytes);
FileDescriptor open_memory_file(const FileAddress& address);  // Invalid if the file is gone.
std::shared_ptr<void> map_memory_file(int descriptor, size_t bytes);

// A process's threads all sleep on its doorbell, and whoever changes what they may be waiting for rings it.
class Doorbell {
 public:
  explicit Doorbell(const FileAddress& address);  // Mute if its process is gone.

  bool is_mute() const { return rings_ == nullptr; }
  uint32_t rings() const { return *rings_; }
  void ring() const;
  // Gives up the machine's lock until there have been more than `seen` rings, or for `limit`.
  void sleep(uint32_t seen, std::chrono::nanoseconds limit) const;

 private:
  std::shared_ptr<std::atomic<uint32_t>> rings_;
};

struct Fault {
  int code, skip;
};

struct Machine {
  Machine();

  int random_up_to(int most) { return std::uniform_int_distribution(0, most)(random); }
  bool has_device(int device) const { return device >= 0 && device < static_cast<int>(gpus.size()); }
  // Counts a call, holds it while it is to hang, and gives the code that it is to fail with, or 0.
  int admit(const std::string& function);

  const Options options;
  const FileAddress doorbell_address;
  const Doorbell doorbell;
  std::vector<int> gpus;  // The physical index of each visible device.
  std::mutex mutex;
  std::mt19937_64 random;
  Counters counters;
  Census census;
  std::map<std::string, int64_t> calls;
  std::map<std::string, Fault> faults;
  std::set<std::string> hanging;
  bool streams_paused = false;
  bool nccl_stalled = false;
};

Machine& machine();
Options options_from_environment();
bool is_forked_child();
bool variable_is(const char* name, const std::string& value);

inline thread_local int current_device = 0;
inline thread_local bool in_host_callback = false;

uintptr_t new_handle();

// Objects by handle. No handle is given twice, so the use of a stale one is always seen.
template <class Handle, class Object>
class Registry {
 public:
  Registry(const char* kind, int64_t& count) : kind_(kind), count_(count) {}

  Handle add(std::shared_ptr<Object> object) {
    ++count_;
    return objects_.emplace(reinterpret_cast<Handle>(new_handle()), std::move(object)).first->first;
  }
  std::shared_ptr<Object> at(Handle handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) violation("use of ", kind_, " that was destroyed or never made");
    return found->second;
  }
  void remove(Handle handle) {
    at(handle);
    objects_.erase(handle);
    --count_;
  }
  const std::map<Handle, std::shared_ptr<Object>>& all() const { return objects_; }

 private:
  const char* kind_;
  int64_t& count_;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

}  // namespace meshcomm::simulator
