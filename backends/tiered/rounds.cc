#include "meshcomm/backends/tiered/rounds.h"

#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::tiered {

void Rounds::add(bool is_send, int peer, std::byte* data, int64_t bytes) {
  if (topology_.host_of(peer) == topology_.own_host()) {
    return add_local(is_send ? OpKind::send : OpKind::recv, peer, bytes > 0 ? data : nullptr, bytes);
  }
  far_.push_back({is_send, peer, fingerprint_});
  append(data, bytes);
}

void Rounds::append(std::byte* data, int64_t bytes) {
  if (bytes == 0) return;
  auto& parts = far_.back().parts;
  if (!parts.empty() && parts.back().end() == data) {
    parts.back() = {parts.back().data(), parts.back().size() + bytes};
  } else {
    parts.emplace_back(data, bytes);
  }
}

void Rounds::broadcast_locally(int root, std::byte* data, int64_t bytes) {
  if (local_ == nullptr) return;
  // A barrier ends in one, so even an empty broadcast must hold the others until the root has come.
  bytes > 0 ? add_local(OpKind::broadcast, root, data, bytes) : add_local(OpKind::broadcast, root, &token_, 1);
}

void Rounds::add_local(OpKind kind, int peer, std::byte* data, int64_t bytes) {
  near_.push_back({.kind = kind,
                   .peer = topology_.local_rank(peer),
                   .in = kind == OpKind::recv ? nullptr : data,
                   .out = kind == OpKind::send ? nullptr : data,
                   .count = bytes,
                   .fingerprint = fingerprint_});
}

absl::Status Rounds::run() {
  if (!far_.empty()) network_.begin_round(lane_, far_, confirmed_);
  if (!near_.empty()) MESHCOMM_RETURN_IF_ERROR(local_->run(near_, {waiter_.time_left()}));
  if (!far_.empty()) MESHCOMM_RETURN_IF_ERROR(waiter_.await_round());
  near_.clear();
  far_.clear();
  return absl::OkStatus();
}

}  // namespace meshcomm::internal::tiered
