#include "meshcomm/rendezvous/torch_store.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

constexpr char kValidate = 0;
constexpr char kSet = 1;
constexpr char kGet = 3;
constexpr char kCheck = 5;
constexpr uint32_t kValidationNumber = 0x3C85F7CE;

// So that a rank whose time is up reports who is missing, and does not blame the store.
constexpr absl::Duration kLeastPatience = absl::Seconds(2);

template <typename Number>
std::string bytes_of(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string blob(const std::string& text) { return bytes_of<uint64_t>(text.size()) + text; }

}  // namespace

TorchStore::TorchStore(FileDescriptor connection, std::string place, absl::Time deadline)
    : connection_(std::move(connection)),
      place_(std::move(place)),
      deadline_(deadline),
      unsent_(kValidate + bytes_of(kValidationNumber)) {}

absl::Status TorchStore::set(const std::string& key, const std::string& value) {
  unsent_ += kSet + blob(key) + blob(value);
  return has(key).status();  // A set has no reply of its own.
}

absl::StatusOr<std::string> TorchStore::get(const std::string& key) {
  MESHCOMM_ASSIGN_OR_RETURN(const bool is_set, has(key));
  if (!is_set) return "";
  unsent_ += kGet + blob(key);
  uint64_t size = 0;
  MESHCOMM_ASSIGN_OR_RETURN(const std::string length, exchange(sizeof(size)));
  std::memcpy(&size, length.data(), sizeof(size));
  if (size > kStoreValueLimit) {
    return absl::ResourceExhaustedError(
        absl::StrCat(describe(), " has ", size, " bytes under ", key, ", above the limit of ", kStoreValueLimit, "."));
  }
  return exchange(size);
}

absl::StatusOr<bool> TorchStore::has(const std::string& key) {
  unsent_ += kCheck + bytes_of<uint64_t>(1) + blob(key);
  MESHCOMM_ASSIGN_OR_RETURN(const std::string missing, exchange(1));
  if (missing[0] == 0 || missing[0] == 1) return missing[0] == 0;
  return absl::FailedPreconditionError(
      absl::StrCat("TORCHELASTIC_USE_AGENT_STORE is True, but what listens at ", place_, " is not torchrun's store."));
}

absl::StatusOr<std::string> TorchStore::exchange(size_t size) {
  const absl::Time deadline = std::max(deadline_, absl::Now() + kLeastPatience);
  std::string reply(size, '\0');
  for (size_t received = 0; received < size;) {
    const bool is_sending = !unsent_.empty();
    pollfd ready = {connection_.get(), static_cast<short>(is_sending ? POLLOUT : POLLIN)};
    if (!poll_until({&ready, 1}, deadline)) return absl::DeadlineExceededError(describe() + " did not answer in time.");
    const ssize_t moved = is_sending ? send(ready.fd, unsent_.data(), unsent_.size(), MSG_NOSIGNAL)
                                     : recv(ready.fd, reply.data() + received, size - received, 0);
    if (moved < 0 && errno == EAGAIN) continue;
    if (moved <= 0) return absl::UnavailableError(describe() + " hung up. Check that torchrun is still running there.");
    if (is_sending) {
      unsent_.erase(0, moved);
    } else {
      received += moved;
    }
  }
  return reply;
}

std::string TorchStore::describe() const { return "torchrun's store at " + place_; }

}  // namespace meshcomm::internal
