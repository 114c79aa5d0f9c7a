// A client of the key-value store in torchrun's agent. A request is an opcode and its fields, in host byte order, and
// a text follows its 64-bit length. There is no error reply: the store hangs up instead.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

inline constexpr size_t kStoreValueLimit = 16 << 10;

// Each call ends by `deadline`, or soon after. `place` is the address, as errors show it.
class TorchStore {
 public:
  TorchStore(FileDescriptor connection, std::string place, absl::Time deadline);

  absl::Status set(const std::string& key, const std::string& value);
  absl::StatusOr<std::string> get(const std::string& key);  // Empty if it is not set.

 private:
  absl::StatusOr<bool> has(const std::string& key);
  // Sends `unsent_`, and reads `size` bytes.
  absl::StatusOr<std::string> exchange(size_t size);
  std::string describe() const;

  const FileDescriptor connection_;
  const std::string place_;
  const absl::Time deadline_;
  std::string unsent_;
};

}  // namespace meshcomm::internal
