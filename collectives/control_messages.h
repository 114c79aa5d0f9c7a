// What the groups of different ranks say to each other over the control links.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "absl/status/status.h"

namespace meshcomm::internal {

enum class Subject : uint8_t {
  // Notices, whose body is a status.
  group_failed,
  world_aborted,
  // Questions.
  group_status,      // Answer: a status.
  activity,          // Answer: the rest of a sentence that starts with the rank.
  collectives,       // Answer: the last ones, as GroupHealth::history writes them.
  sends_to_asker,    // Answer: likewise.
  recvs_from_asker,  // Answer: likewise.
  audit,             // Question and answer are ChainAudit's.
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
