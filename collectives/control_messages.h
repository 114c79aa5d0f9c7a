// What the groups of different ranks say to each other over the control links.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace meshcomm::internal {

// A control thread answers at once, unless its process is stopped.
inline constexpr absl::Duration kAnswerTime = absl::Seconds(2);

enum class Subject : uint8_t {
  // Notices.
  group_failed,   // Body: a status.
  world_aborted,  // Body: a status.
  knock,          // The sender has been waiting for the receiver in this channel for a while.
  write_trace,
  call_refused,  // Body: a RefusalLedger's notice.
  // Questions.
  group_status,      // Answer: a status.
  activity,          // Answer: an Activity.
  collectives,       // Answer: the last ones, as GroupHealth::history writes them.
  sends_to_asker,    // Answer: likewise.
  recvs_from_asker,  // Answer: likewise.
  audit,             // Question and answer are ChainAudit's.
  // A notice of the backend between hosts.
  letter,
};

struct ControlMessage {
  Subject subject = Subject::activity;
  uint64_t channel = 0;
  std::string body = {};

  std::string encode() const {
    return static_cast<char>(subject) + std::string(reinterpret_cast<const char*>(&channel), sizeof(channel)) + body;
  }

  static ControlMessage decode(const std::string& bytes) {
    ControlMessage message;
    if (bytes.size() <= sizeof(channel)) return message;
    message.subject = static_cast<Subject>(bytes[0]);
    std::memcpy(&message.channel, &bytes[1], sizeof(channel));
    message.body = bytes.substr(1 + sizeof(channel));
    return message;
  }
};

inline std::string encode_status(const absl::Status& status) {
  return static_cast<char>(status.code()) + std::string(status.message());
}

inline absl::Status decode_status(const std::string& bytes) {
  return bytes.empty() ? absl::OkStatus() : absl::Status(static_cast<absl::StatusCode>(bytes[0]), bytes.substr(1));
}

}  // namespace meshcomm::internal
