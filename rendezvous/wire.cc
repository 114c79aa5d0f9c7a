#include "meshcomm/rendezvous/wire.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>

namespace meshcomm::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "a header is sent as it lies in memory");

constexpr uint32_t kMagic = 0x6873656d;  // "mesh"
constexpr uint16_t kHasDescriptor = 1;
constexpr uint16_t kOversize = 2;

// The part of a frame that is still to be moved, as sendmsg() and recvmsg() want it.
class Remainder {
 public:
  Remainder(iovec header, std::string& topic, std::string& payload, size_t bytes_done)
      : pieces_{{header, {topic.data(), topic.size()}, {payload.data(), payload.size()}}} {
    for (iovec& piece : pieces_) {
      const size_t skipped = std::min(bytes_done, piece.iov_len);
      piece = {static_cast<char*>(piece.iov_base) + skipped, piece.iov_len - skipped};
      bytes_done -= skipped;
    }
  }

  msghdr message(bool with_descriptor) {
    msghdr message = {.msg_iov = pieces_.data(), .msg_iovlen = pieces_.size()};
    if (with_descriptor) {
      message.msg_control = control_;
      message.msg_controllen = CMSG_LEN(sizeof(int));  // With no padding, which a second descriptor would fit into.
    }
    return message;
  }

 private:
  std::array<iovec, 3> pieces_;
  alignas(cmsghdr) char control_[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

void FrameSocket::queue(Frame frame) {
  if (frame.payload.size() > kFrameLimit) {
    frame.payload.clear();
    frame.payload.shrink_to_fit();
    frame.oversize = true;
  }
  const uint16_t flags = (frame.descriptor.valid() ? kHasDescriptor : 0) | (frame.oversize ? kOversize : 0);
  const Header header = {kMagic, frame.kind, flags, static_cast<uint32_t>(frame.topic.size()),
                         static_cast<uint32_t>(frame.payload.size())};
  outgoing_.push_back({header, std::move(frame)});
  unsent_bytes_ += outgoing_.back().size();
}

void FrameSocket::queue_shared(FrameKind kind, std::shared_ptr<std::string> payload) {
  const Header header = {kMagic, kind, 0, 0, static_cast<uint32_t>(payload->size())};
  outgoing_.push_back({header, {kind}, 0, std::move(payload)});
  unsent_bytes_ += outgoing_.back().size();
}

ssize_t FrameSocket::send_some(Transfer& transfer) {
  const int descriptor = transfer.bytes_done == 0 ? transfer.frame.descriptor.get() : -1;
  Remainder remainder({&transfer.header, sizeof(Header)}, transfer.frame.topic, transfer.payload(),
                      transfer.bytes_done);
  msghdr message = remainder.message(descriptor >= 0);
  if (cmsghdr* const control = CMSG_FIRSTHDR(&message)) {
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(control), &descriptor, sizeof(int));
  }
  return sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
}

FrameSocket::Flush FrameSocket::flush() {
  while (!outgoing_.empty()) {
    Transfer& transfer = outgoing_.front();
    if (const ssize_t sent = send_some(transfer); sent >= 0) {
      unsent_bytes_ -= sent;
      transfer.bytes_done += sent;
      if (transfer.bytes_done == transfer.size()) outgoing_.pop_front();
    } else if (errno == EAGAIN) {
      return Flush::full;
    } else if (errno == ETOOMANYREFS || errno == ENOBUFS || errno == ENOMEM) {
      return Flush::crowded;
    } else {
      if (error_ == 0) error_ = errno;
      shutdown(socket_.get(), SHUT_RDWR);  // No later frame may follow the gap. What has come can still be read.
      outgoing_.clear();
      unsent_bytes_ = 0;
    }
  }
  return Flush::done;
}

ssize_t FrameSocket::receive_some() {
  Remainder remainder({&incoming_.header, sizeof(Header)}, incoming_.frame.topic, incoming_.payload(),
                      incoming_.bytes_done);
  msghdr message = remainder.message(true);
  const ssize_t received = recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
  const cmsghdr* const control = received > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS && control->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(control), sizeof(int));
    incoming_.frame.descriptor = FileDescriptor(descriptor);
  }
  return received;
}

bool FrameSocket::begin_body(size_t limit) {
  const Header& header = incoming_.header;
  if (header.magic != kMagic || header.topic_size > limit || header.payload_size > limit) return false;
  Frame& frame = incoming_.frame;
  frame.kind = header.kind;
  frame.oversize = (header.flags & kOversize) != 0;
  frame.descriptor_lost = (header.flags & kHasDescriptor) != 0 && !frame.descriptor.valid();
  frame.topic.resize(header.topic_size);
  frame.payload.resize(header.payload_size);
  return true;
}

std::optional<Frame> FrameSocket::receive(size_t limit) {
  while (!ended_) {
    const ssize_t received = receive_some();
    if (received < 0 && errno == EAGAIN) break;
    if (received <= 0) {
      if (received < 0 && error_ == 0) error_ = errno;
      ended_ = true;
      break;
    }
    incoming_.bytes_done += received;
    if (incoming_.bytes_done == sizeof(Header) && !begin_body(limit)) {
      error_ = EPROTO;
      ended_ = true;
    } else if (incoming_.bytes_done == incoming_.size()) {
      return std::exchange(incoming_, {}).frame;
    }
  }
  return std::nullopt;
}

Encoder& Encoder::number(uint64_t value) {
  for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<char>(value | 0x80));
  bytes_.push_back(static_cast<char>(value));
  return *this;
}

Encoder& Encoder::text(std::string_view value) {
  number(value.size()).bytes_.append(value);
  return *this;
}

Encoder& Encoder::status(const absl::Status& value) {
  return number(value.raw_code()).text(std::string(value.message()));
}

uint64_t Decoder::number(uint64_t most) {
  uint64_t value = 0;
  for (int shift = 0; ok_ && shift < 64 && !rest_.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (value > most) break;
    if (byte < 0x80) return value;
  }
  ok_ = false;
  return 0;
}

std::string Decoder::text() {
  const size_t size = number();
  ok_ = ok_ && size <= rest_.size();
  if (!ok_) return {};
  std::string value(rest_.substr(0, size));
  rest_.remove_prefix(size);
  return value;
}

absl::Status Decoder::status() {
  const auto code = static_cast<absl::StatusCode>(number());
  return {code, text()};
}

}  // namespace meshcomm::internal
