#include "tests/simulator/machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <climits>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace meshcomm::simulator {
namespace {

constexpr char kOptionsVariable[] = "MESHCOMM_SIMULATOR";
std::atomic<pid_t> machine_process = 0;

template <class Visit>
void for_each_option(Options& options, Visit visit) {
  visit("seed", options.seed);
  visit("driver", options.driver);
  visit("gpus", options.gpus);
  visit("compute_capability", options.compute_capability);
  visit("memory_mib", options.memory_mib);
  visit("nccl_version", options.nccl_version);
  visit("max_delay_us", options.max_delay_us);
  visit("max_polls", options.max_polls);
  visit("one_kernel_at_a_time", options.one_kernel_at_a_time);
  visit("remote_errors", options.remote_errors);
  visit("mismatch", options.mismatch);
}

// As in CUDA, the list ends at the first entry that names no GPU.
std::vector<int> visible_gpus(int count) {
  std::vector<int> gpus;
  const char* const listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) {
    for (int gpu = 0; gpu < count; ++gpu) gpus.push_back(gpu);
    return gpus;
  }
  for (const absl::string_view entry : absl::StrSplit(listed, ',')) {
    int gpu = 0;
    if (!absl::SimpleAtoi(entry, &gpu) || gpu < 0 || gpu >= count) break;
    gpus.push_back(gpu);
  }
  return gpus;
}

std::string file_name(uint64_t nonce) { return absl::StrCat("meshcomm simulator ", nonce); }

template <class Body>
auto with_machine(Body body) {
  const std::scoped_lock lock(machine().mutex);
  machine().doorbell.ring();
  return body(machine());
}

}  // namespace

void report_violation(const std::string& cause) {
  std::fprintf(stderr, "simulator: %s\n", cause.c_str());
  std::fflush(nullptr);
  _exit(kViolation);
}

FileAddress create_memory_file(int64_t bytes) {
  std::random_device entropy;
  const uint64_t nonce = uint64_t{entropy()} << 32 | entropy();
  const int descriptor = memfd_create(file_name(nonce).c_str(), MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, bytes) != 0) violation("no memory file: ", std::strerror(errno));
  return {getpid(), descriptor, nonce};
}

FileDescriptor open_memory_file(const FileAddress& address) {
  const std::string path = absl::StrCat("/proc/", address.process, "/fd/", address.descriptor);
  std::error_code error;
  if (std::filesystem::read_symlink(path, error).string().find(file_name(address.nonce)) == std::string::npos)
    return {};
  return FileDescriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
}

std::shared_ptr<void> map_memory_file(int descriptor, size_t bytes) {
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) violation("cannot map a memory file: ", std::strerror(errno));
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

Doorbell::Doorbell(const FileAddress& address) {
  const FileDescriptor file = open_memory_file(address);
  if (!file.valid()) return;
  rings_ = std::static_pointer_cast<std::atomic<uint32_t>>(map_memory_file(file.get(), sizeof(uint32_t)));
}

void Doorbell::ring() const {
  if (is_mute()) return;
  ++*rings_;
  syscall(SYS_futex, rings_.get(), FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::sleep(uint32_t seen, std::chrono::nanoseconds limit) const {
  const timespec timeout{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  machine().mutex.unlock();
  syscall(SYS_futex, rings_.get(), FUTEX_WAIT, seen, &timeout, nullptr, 0);
  machine().mutex.lock();
}

Machine::Machine()
    : options(options_from_environment()),
      doorbell_address(create_memory_file(sizeof(uint32_t))),
      doorbell(doorbell_address),
      gpus(visible_gpus(options.gpus)),
      random(options.seed) {
  machine_process = getpid();
}

int Machine::admit(const std::string& function) {
  if (in_host_callback) violation(function, " was called from a host callback");
  ++calls[function];
  while (hanging.contains(function)) doorbell.sleep(doorbell.rings(), std::chrono::seconds(1));
  const auto fault = faults.find(function);
  if (fault == faults.end() || fault->second.skip-- > 0) return 0;
  return faults.extract(fault).mapped().code;
}

Machine& machine() {
  static auto& instance = *new Machine;
  return instance;
}

Options options_from_environment() {
  Options options;
  const char* const text = std::getenv(kOptionsVariable);
  for (const absl::string_view entry : absl::StrSplit(text ? text : "", ',', absl::SkipWhitespace())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(entry, absl::MaxSplits('=', 1));
    int value = 0;
    bool is_set = false;
    for_each_option(options, [&]<class T>(const char* name, T& option) {
      if (absl::StripAsciiWhitespace(parts.first) != name || !absl::SimpleAtoi(parts.second, &value)) return;
      option = static_cast<T>(value);
      is_set = value >= 0;
    });
    if (!is_set) violation(kOptionsVariable, ": \"", entry, "\" is not OPTION=NUMBER; see simulator.h");
  }
  return options;
}

bool is_forked_child() { return machine_process != 0 && machine_process != getpid(); }

bool variable_is(const char* name, const std::string& value) {
  const char* const text = std::getenv(name);
  return text != nullptr && text == value;
}

uintptr_t new_handle() {
  static uintptr_t last = 0x1000;
  return last += 0x10;
}

std::vector<std::string> environment(const Options& options) {
  Dl_info library{};
  dladdr(&machine_process, &library);
  std::vector<std::string> entries;
  Options copy = options;
  for_each_option(
      copy, [&](const char* name, auto value) { entries.push_back(absl::StrCat(name, "=", static_cast<int>(value))); });
  return {absl::StrCat("MESHCOMM_NCCL_LIBRARY=", library.dli_fname),
          "MESHCOMM_DEVICE=", absl::StrCat(kOptionsVariable, "=", absl::StrJoin(entries, ","))};
}

void install(const Options& options) {
  if (machine_process != 0) violation("install() came after the first CUDA or NCCL call of this process or its parent");
  for (const std::string& variable : environment(options)) {
    const size_t equals = variable.find('=');
    setenv(variable.substr(0, equals).c_str(), variable.substr(equals + 1).c_str(), 1);
  }
}

void fail_call(const std::string& function, int code, int skip) {
  with_machine([&](Machine& self) { self.faults[function] = {code, skip}; });
}

void hang_call(const std::string& function, bool hang) {
  with_machine([&](Machine& self) {
    self.hanging.erase(function);
    if (hang) self.hanging.insert(function);
  });
}

void pause_streams(bool pause) {
  with_machine([&](Machine& self) { self.streams_paused = pause; });
}

void stall_nccl_kernels(bool stall) {
  with_machine([&](Machine& self) { self.nccl_stalled = stall; });
}

int64_t call_count(const std::string& function) {
  return with_machine([&](Machine& self) { return self.calls[function]; });
}

Counters counters() {
  return with_machine([](Machine& self) { return self.counters; });
}

Census census() {
  return with_machine([](Machine& self) { return self.census; });
}

std::string leaks() {
  const Census now = census();
  std::vector<std::string> found;
  for (const auto& [count, kind] : {std::pair{now.communicators, "communicators"},
                                    {now.streams, "streams"},
                                    {now.events, "events"},
                                    {now.graphs, "graphs"},
                                    {now.allocations, "allocations"},
                                    {now.open_groups, "open groups"}}) {
    if (count != 0) found.push_back(absl::StrCat(count, " ", kind));
  }
  return absl::StrJoin(found, ", ");
}

}  // namespace meshcomm::simulator
