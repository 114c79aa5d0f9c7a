// What travels on a socket, while joining and after. A frame is a 16-byte header (a magic number, its kind, flags and
// two lengths), then its topic, then its payload. A descriptor rides on the header's first byte.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// Limits on a frame's topic and payload, each: before its sender has shown a secret, and after.
inline constexpr size_t kStrangerFrameLimit = 16 << 10;
inline constexpr size_t kFrameLimit = 256 << 20;
// How many connections that have shown no secret are kept beyond one for each rank. The oldest makes way.
inline constexpr size_t kSpareConnections = 64;

enum class FrameKind : uint16_t {
  // While joining: see meeting.h.
  arrival,
  seated,
  listen,
  listening,
  table,
  failure,
  // On a control link: see switchboard.h.
  hello,
  goodbye,
  message,
  notice,
  question,
  answer,
  // While joining, to a rank of another job. Kinds keep their numbers, so that any version can be told that it differs.
  other_job,
};

struct Frame {
  FrameKind kind;
  std::string payload = {};
  std::string topic = {};
  FileDescriptor descriptor = {};
  bool oversize = false;         // The payload was above kFrameLimit, and stayed behind.
  bool descriptor_lost = false;  // One was sent, and this process could not take it.
};

// A stream socket that carries frames. It never waits and never raises SIGPIPE. One thread at a time.
class FrameSocket {
 public:
  enum class Flush {
    done,     // Nothing is left. That includes a broken socket, whose end receive() reports after the last frame.
    full,     // Try again when the socket is writable.
    crowded,  // Try again soon: this user has too many descriptors in flight.
  };

  explicit FrameSocket(FileDescriptor socket) : socket_(std::move(socket)) {}
  const FileDescriptor& socket() const { return socket_; }

  void queue(Frame frame);
  // For one payload, within kFrameLimit, that goes to many sockets.
  void queue_shared(FrameKind kind, std::shared_ptr<std::string> payload);
  Flush flush();
  size_t unsent_bytes() const { return unsent_bytes_; }

  // The next frame, once all of it is here.
  std::optional<Frame> receive(size_t limit);
  // Whether no more frames will come, and the errno of why: 0 for an orderly end, EPROTO for what is not a frame.
  bool ended() const { return ended_; }
  int error() const { return error_; }

 private:
  struct Header {
    uint32_t magic;
    FrameKind kind;
    uint16_t flags;
    uint32_t topic_size;
    uint32_t payload_size;
  };
  struct Transfer {
    Header header = {};
    Frame frame = {};
    size_t bytes_done = 0;
    std::shared_ptr<std::string> shared_payload = {};  // In place of the frame's.

    std::string& payload() { return shared_payload ? *shared_payload : frame.payload; }
    size_t size() { return sizeof(Header) + frame.topic.size() + payload().size(); }
  };

  // Each moves part of what is left of the frame, as sendmsg() or recvmsg() would.
  ssize_t send_some(Transfer& transfer);
  ssize_t receive_some();
  bool begin_body(size_t limit);

  FileDescriptor socket_;
  std::deque<Transfer> outgoing_;
  size_t unsent_bytes_ = 0;
  Transfer incoming_;
  bool ended_ = false;
  int error_ = 0;
};

// The fields of a payload: a number is 7 bits to a byte, low bits first, and a text follows its length.
class Encoder {
 public:
  Encoder& number(uint64_t value);
  Encoder& text(std::string_view value);
  Encoder& status(const absl::Status& value);
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Reads what an Encoder wrote. After a field that is cut short or out of range, all are empty and ok() is false.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}
  uint64_t number(uint64_t most = INT32_MAX);
  std::string text();
  absl::Status status();
  bool ok() const { return ok_; }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace meshcomm::internal
