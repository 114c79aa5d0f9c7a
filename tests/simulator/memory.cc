#include "tests/simulator/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "tests/simulator/machine.h"

namespace meshcomm::simulator {
namespace {

constexpr int64_t kAddressSpace = int64_t{128} << 30;
constexpr int64_t kAlignment = 256;  // All that cudaMalloc promises.
// Poisoning the rest of a huge allocation would cost memory that a test may never use.
constexpr int64_t kMostPoisoned = 64 << 20;

struct Allocation {
  Block block;
  std::unique_ptr<std::byte, decltype(&std::free)> backing;
};

std::atomic<uintptr_t> first_address = 0;
struct sigaction previous_action;

// Returning runs the access again, which then ends the process as it would have without this handler.
void explain_fault(int, siginfo_t* fault, void*) {
  constexpr char kMessage[] = "simulator: the host touched device memory\n";
  if (is_device_address(fault->si_addr)) std::ignore = write(STDERR_FILENO, kMessage, sizeof(kMessage) - 1);
  sigaction(SIGSEGV, &previous_action, nullptr);
}

struct Memory {
  Memory() {
    void* const range = mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) violation("cannot reserve device addresses: ", std::strerror(errno));
    first_address = next_address = reinterpret_cast<uintptr_t>(range);
    struct sigaction action {};
    action.sa_sigaction = explain_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &previous_action);
  }

  uintptr_t next_address;
  std::map<uintptr_t, Allocation> allocations;
  std::map<int, int64_t> bytes_in_use;
};

Memory& memory() {
  static auto& instance = *new Memory;
  return instance;
}

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

std::vector<uintptr_t> sorted_run_starts(const Access& access) {
  std::vector<uintptr_t> starts = {number(access.address)};
  for (const Access::Axis& axis : access.axes) {
    const size_t inner = starts.size();
    starts.resize(inner * axis.length);
    for (size_t index = inner; index < starts.size(); ++index) starts[index] = starts[index - inner] + axis.stride;
  }
  std::sort(starts.begin(), starts.end());
  return starts;
}

}  // namespace

int64_t Access::extent() const {
  int64_t bytes = run_bytes;
  for (const Axis& axis : axes) bytes += (axis.length - 1) * axis.stride;
  return bytes;
}

bool conflict(const Access& first, const Access& second) {
  if ((!first.is_write && !second.is_write) || first.run_bytes == 0 || second.run_bytes == 0) return false;
  if (number(first.address) + first.extent() <= number(second.address)) return false;
  if (number(second.address) + second.extent() <= number(first.address)) return false;
  const std::vector<uintptr_t> starts = sorted_run_starts(first);
  return std::ranges::any_of(sorted_run_starts(second), [&](uintptr_t start) {
    const auto next = std::upper_bound(starts.begin(), starts.end(), start - first.run_bytes);
    return next != starts.end() && *next < start + second.run_bytes;
  });
}

bool charge_memory(int device, int64_t bytes) {
  int64_t& in_use = memory().bytes_in_use[device];
  if (bytes > (int64_t{machine().options.memory_mib} << 20) - in_use) return false;
  in_use += bytes;
  return true;
}

void* allocate_memory(int device, int64_t bytes) {
  if (bytes < 0 || !charge_memory(device, bytes)) return nullptr;
  const int64_t rounded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  const uintptr_t address = memory().next_address + kAlignment;
  if (address + rounded >= first_address + kAddressSpace) violation("this process has used up its device addresses");
  auto* const backing = static_cast<std::byte*>(std::aligned_alloc(kAlignment, rounded));
  if (backing == nullptr) {
    charge_memory(device, -bytes);
    return nullptr;
  }
  std::memset(backing, kPoison, std::min(bytes, kMostPoisoned));
  memory().next_address = address + rounded;
  memory().allocations.emplace(address, Allocation{{device, bytes}, {backing, &std::free}});
  ++machine().census.allocations;
  return reinterpret_cast<void*>(address);
}

void free_memory(void* address) {
  const Block block = block_at(address);
  charge_memory(block.device, -block.bytes);
  memory().allocations.erase(number(address));
  --machine().census.allocations;
}

Block block_at(const void* address) {
  const auto found = memory().allocations.find(number(address));
  if (found == memory().allocations.end()) violation("cudaFree of memory that is already free, or not from cudaMalloc");
  return found->second.block;
}

bool is_device_address(const void* address) {
  return first_address != 0 && number(address) - first_address < kAddressSpace;
}

std::byte* backing_of(const void* address, int64_t bytes, int device, const std::string& user) {
  if (bytes == 0) return nullptr;
  if (address == nullptr) violation(user, " was given a null buffer");
  if (!is_device_address(address)) violation(user, " was given pageable host memory");
  auto found = memory().allocations.upper_bound(number(address));
  if (found == memory().allocations.begin()) violation(user, " was given freed memory");
  const auto& [start, allocation] = *--found;
  const auto offset = static_cast<int64_t>(number(address) - start);
  const int64_t room = allocation.block.bytes - offset;
  if (room < 0) violation(user, " was given freed memory");
  if (bytes < 0 || bytes > room) violation(user, " needs ", bytes, " bytes, and its buffer is too short: ", room);
  if (device != kAnyDevice && device != allocation.block.device) {
    violation(user, " runs on device ", device, " and was given memory of device ", allocation.block.device);
  }
  return allocation.backing.get() + offset;
}

}  // namespace meshcomm::simulator
