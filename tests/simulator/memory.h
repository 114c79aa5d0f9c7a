// Device memory. Its addresses lie in a range that the host can neither read nor write, and none is given twice. The
// bytes are kept elsewhere, where only simulated work finds them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace meshcomm::simulator {

// The bytes that an operation reads or writes: one gapless run, repeated along any axes.
struct Access {
  struct Axis {
    int64_t length, stride;
  };
  const void* address;
  int64_t run_bytes;
  bool is_write;
  std::vector<Axis> axes = {};

  int64_t extent() const;
};

// Whether they share a byte that one of them writes.
bool conflict(const Access& first, const Access& second);

// Takes from a GPU's budget, or gives back when `bytes` is negative. False if there is not enough.
bool charge_memory(int device, int64_t bytes);

void* allocate_memory(int device, int64_t bytes);  // Null if there is not enough.
void free_memory(void* address);

struct Block {
  int device;
  int64_t bytes;
};
Block block_at(const void* address);  // A violation unless cudaMalloc gave this address and it is still valid.

bool is_device_address(const void* address);

// Where the bytes really are. A violation, naming `user`, unless they lie in one live allocation of `device`.
inline constexpr int kAnyDevice = -1;
std::byte* backing_of(const void* address, int64_t bytes, int device, const std::string& user);

}  // namespace meshcomm::simulator
