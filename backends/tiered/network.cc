#include "meshcomm/backends/tiered/network.h"

#include <algorithm>
#include <cstring>

#include "meshcomm/core/bulk_copy.h"

namespace meshcomm::internal::tiered {
namespace {

// How many messages a sender may be ahead on a lane. It bounds what a slow receiver has to hold.
constexpr uint64_t kWindow = 16;
// A control link takes no letter above 256 MiB. Only a build without Gloo comes near.
constexpr int64_t kMostEnclosedBytes = 255 << 20;

enum class LetterKind : uint32_t { news, question, answer, address, envelope, envelope_with_message };

int64_t bytes_in(gloo::Parts parts) {
  int64_t bytes = 0;
  for (const absl::Span<std::byte> part : parts) bytes += std::ssize(part);
  return bytes;
}

}  // namespace

// The start of every letter.
struct Network::Header {
  LetterKind kind = LetterKind::news;
  int32_t from = 0, to = 0;
  uint16_t retired = 0, lane = 0;
  Progress progress = {};
  uint64_t call = 0, call_fingerprint = 0;
  std::array<uint64_t, 2> taken = {};
  // Of an envelope's message.
  uint64_t fingerprint = 0;
  int64_t bytes = 0;

  std::string encode() const { return {reinterpret_cast<const char*>(this), sizeof(Header)}; }

  static std::optional<Header> decode(std::string_view letter) {
    if (letter.size() < sizeof(Header)) return std::nullopt;
    Header header;
    std::memcpy(&header, letter.data(), sizeof(Header));
    return header;
  }
};

Network::Network(GroupRank rank, int size, Links& links, gloo::Interface* interface)
    : rank_(rank.value()), size_(size), links_(links) {
  if (interface != nullptr) connections_ = interface->make_connections(connection_events());
}

gloo::Connections::Events Network::connection_events() {
  return {.on_connected =
              [this](int id) {
                const std::scoped_lock lock(mutex_);
                peers_[id].connection = Connection::connected;
                advance(id);
              },
          .on_received =
              [this](int id) {
                const std::scoped_lock lock(mutex_);
                peers_[id].in_transit.pop_front();
                advance(id, true);
              },
          .on_broken =
              [this](int id, const absl::Status& reason) {
                const std::scoped_lock lock(mutex_);
                note(id, reason);
              }};
}

void Network::post(int id, Header header, gloo::Parts body) {
  Peer& peer = peers_[id];
  header.from = rank_;
  header.to = id;
  header.retired = retired_;
  header.lane = lane_;
  header.progress = progress_;
  // An asker that is behind can compare only a call that it has made.
  header.call = progress_.entered;
  if (header.kind == LetterKind::answer) header.call = std::min(header.call, peer.standing.progress.entered);
  const std::optional<uint64_t> fingerprint = fingerprint_of(header.call);
  if (!fingerprint) header.call = 0;
  header.call_fingerprint = fingerprint.value_or(0);
  for (int lane = 0; lane < 2; ++lane) {
    Incoming& incoming = peer.incoming[lane];
    incoming.reported = lane == lane_ && !peer.in_transit.empty() ? peer.in_transit.front() : incoming.matched;
    header.taken[lane] = incoming.reported;
  }
  std::string letter = header.encode();
  for (const absl::Span<std::byte> part : body) letter.append(reinterpret_cast<const char*>(part.data()), part.size());
  links_.post(GroupRank(id), std::move(letter));
}

void Network::deliver(std::string_view letter) {
  const std::optional<Header> header = Header::decode(letter);
  if (!header || header->from < 0 || header->from >= size_ || header->lane > 1) return;
  const std::string_view body = letter.substr(sizeof(Header));
  const int id = header->from;

  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  Peer& peer = peers_[id];
  // The reply of a rank that has dropped the group has only zeros to tell.
  if (header->progress.entered >= peer.standing.progress.entered) peer.standing.progress = header->progress;
  if (header->call > 0) std::tie(peer.call, peer.call_fingerprint) = std::pair(header->call, header->call_fingerprint);
  for (int lane = 0; lane < 2; ++lane)
    peer.outgoing[lane].taken = std::max(peer.outgoing[lane].taken, header->taken[lane]);
  peer.standing.retired = header->retired != 0;

  std::deque<Envelope>& envelopes = peer.incoming[header->lane].envelopes;
  switch (header->kind) {
    case LetterKind::question:
      post(id, {LetterKind::answer});
      break;
    case LetterKind::answer:
      peer.standing.owes_answer = false;
      break;
    case LetterKind::address:
      take_address(id, std::string(body));
      break;
    case LetterKind::envelope:
      envelopes.push_back({header->fingerprint, header->bytes, std::nullopt});
      break;
    case LetterKind::envelope_with_message:
      envelopes.push_back({header->fingerprint, std::ssize(body), std::string(body)});
      break;
    case LetterKind::news:
      break;
  }
  advance(id);
  if (header->kind == LetterKind::answer || peer.standing.retired) stir();
}

std::optional<std::string> Network::reply_after_dropping(std::string_view letter) {
  const std::optional<Header> header = Header::decode(letter);
  if (!header || header->kind != LetterKind::question) return std::nullopt;
  return Header{.kind = LetterKind::answer, .from = header->to, .to = header->from, .retired = 1}.encode();
}

void Network::enter_collective(uint64_t fingerprint) {
  const std::scoped_lock lock(mutex_);
  fingerprints_[++progress_.entered % kRememberedCalls] = fingerprint;
}

void Network::finish_collective() {
  const std::scoped_lock lock(mutex_);
  progress_.finished = progress_.entered + 1;
}

std::optional<uint64_t> Network::fingerprint_of(uint64_t call) const {
  if (call == 0 || call > progress_.entered || progress_.entered - call >= kRememberedCalls) return std::nullopt;
  return fingerprints_[call % kRememberedCalls];
}

void Network::begin_round(Lane lane, absl::Span<const Message> messages, bool confirmed) {
  const std::scoped_lock lock(mutex_);
  lane_ = static_cast<int>(lane);
  confirmed_ = confirmed;
  for (const Message& message : messages) {
    Peer& peer = peers_[message.peer];
    (message.is_send ? peer.sends : peer.recvs).push_back(&message);
    awaited_.insert(message.peer);
  }
  for (const Message& message : messages) advance(message.peer);
}

void Network::advance(int id, bool owes_receipt) {
  if (closed_ || !awaited_.contains(id)) return;
  Peer& peer = peers_[id];
  advance_sends(id, peer);
  if (advance_recvs(id, peer) || owes_receipt) post(id, {LetterKind::news});

  const bool has_receipts = std::all_of(peer.outgoing.begin(), peer.outgoing.end(), [&](const Outgoing& outgoing) {
    return outgoing.taken >= (retired_ ? outgoing.needed_at_end : outgoing.needed_in_round);
  });
  if (!has_receipts || !peer.sends.empty() || !peer.recvs.empty() || !peer.in_transit.empty()) return;
  awaited_.erase(id);
  if (!awaited_.empty()) return;
  if (connections_) connections_->forget_sends();
  changed_.notify_all();
}

void Network::advance_sends(int id, Peer& peer) {
  Outgoing& outgoing = peer.outgoing[lane_];
  for (; !peer.sends.empty() && outgoing.sent < outgoing.taken + kWindow; peer.sends.pop_front()) {
    const Message& message = *peer.sends.front();
    Header header{.kind = LetterKind::envelope, .fingerprint = message.fingerprint, .bytes = bytes_in(message.parts)};
    if (!connections_ && header.bytes > kMostEnclosedBytes) {
      return note(id, absl::ResourceExhaustedError("a build without Gloo moves at most 255 MiB of metadata at once"));
    }
    ++outgoing.sent;
    outgoing.latest_fingerprint = message.fingerprint;
    if (confirmed_) outgoing.needed_at_end = outgoing.sent;
    if (header.bytes <= kEnclosedUpToBytes || !connections_) {
      header.kind = LetterKind::envelope_with_message;
      post(id, header, message.parts);
    } else {
      outgoing.needed_in_round = outgoing.sent;
      peer.unoffered.push_back(&message);
      post(id, header);
    }
  }
  if (peer.connection != Connection::connected) return;
  for (const Message* const message : peer.unoffered) note(id, connections_->send(id, message->parts));
  peer.unoffered.clear();
}

bool Network::advance_recvs(int id, Peer& peer) {
  Incoming& incoming = peer.incoming[lane_];
  bool took_enclosed = false;
  while (!peer.recvs.empty() && !incoming.envelopes.empty()) {
    const Message& message = *peer.recvs.front();
    const Envelope& envelope = incoming.envelopes.front();
    if (envelope.fingerprint != message.fingerprint || envelope.bytes != bytes_in(message.parts)) {
      if (!mismatch_) mismatch_ = {GroupRank(id), Lane(lane_) == Lane::sends ? Chain::receives : Chain::collectives};
      stir();
      break;
    }
    if (envelope.enclosed) {
      const auto* next = reinterpret_cast<const std::byte*>(envelope.enclosed->data());
      for (const absl::Span<std::byte> part : message.parts) {
        copy_bytes(part.data(), std::exchange(next, next + part.size()), std::ssize(part));
      }
      took_enclosed = true;
    } else if (peer.connection == Connection::connected) {
      peer.in_transit.push_back(incoming.matched);
      note(id, connections_->recv(id, message.parts));
    } else {
      listen(id, peer);
      break;
    }
    ++incoming.matched;
    incoming.envelopes.pop_front();
    peer.recvs.pop_front();
  }
  return took_enclosed && (confirmed_ || incoming.matched - incoming.reported >= kWindow / 2);
}

// The receiver begins. Both members are in their calls by then, so neither port stays open for long.
void Network::listen(int id, Peer& peer) {
  if (peer.connection != Connection::none || breakage_) return;
  if (!connections_) return note(id, absl::FailedPreconditionError("only one of the two was built with Gloo"));
  absl::StatusOr<std::string> address = connections_->listen(id);
  if (!address.ok()) return note(id, address.status());
  peer.connection = Connection::listening;
  post(id, {LetterKind::address}, {absl::MakeSpan(reinterpret_cast<std::byte*>(address->data()), address->size())});
}

void Network::take_address(int id, std::string address) {
  Peer& peer = peers_[id];
  listen(id, peer);
  if (peer.connection != Connection::listening) return;
  peer.connection = Connection::connecting;
  note(id, connections_->connect(id, std::move(address)));
}

void Network::note(int id, const absl::Status& status) {
  if (status.ok() || breakage_) return;
  breakage_ = {GroupRank(id), status};
  stir();
}

void Network::stir() {
  stirred_ = true;
  changed_.notify_all();
}

void Network::wake() {
  const std::scoped_lock lock(mutex_);
  stir();
}

bool Network::wait(absl::Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(limit), [&] { return awaited_.empty() || stirred_; });
  stirred_ = false;
  return awaited_.empty();
}

void Network::sleep(absl::Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(limit), [&] { return stirred_; });
  stirred_ = false;
}

std::vector<GroupRank> Network::awaited() const {
  const std::scoped_lock lock(mutex_);
  return {awaited_.begin(), awaited_.end()};
}

std::vector<uint64_t> Network::held_up() const {
  const std::scoped_lock lock(mutex_);
  std::vector<uint64_t> fingerprints;
  for (const int id : awaited_) {
    const Peer& peer = peers_.at(id);
    const Outgoing& outgoing = peer.outgoing[lane_];
    if (!peer.recvs.empty()) fingerprints.push_back(peer.recvs.front()->fingerprint);
    if (!peer.sends.empty() || outgoing.taken < outgoing.needed_in_round) {
      fingerprints.push_back(outgoing.latest_fingerprint);
    }
  }
  return fingerprints;
}

std::optional<Network::Disagreement> Network::find_disagreement() const {
  const std::scoped_lock lock(mutex_);
  if (mismatch_) return mismatch_;
  for (const auto& [id, peer] : peers_) {
    if (fingerprint_of(peer.call).value_or(peer.call_fingerprint) != peer.call_fingerprint) {
      return Disagreement{GroupRank(id), Chain::collectives};
    }
  }
  return std::nullopt;
}

std::optional<Network::Breakage> Network::breakage() const {
  const std::scoped_lock lock(mutex_);
  if (breakage_ || !connections_) return breakage_;
  for (const int id : awaited_) {
    if (peers_.at(id).in_transit.empty()) continue;
    if (absl::Status status = connections_->check(id); !status.ok()) return Breakage{GroupRank(id), std::move(status)};
  }
  return std::nullopt;
}

Network::Standing Network::standing(GroupRank peer) const {
  const std::scoped_lock lock(mutex_);
  const auto found = peers_.find(peer.value());
  return found == peers_.end() ? Standing{} : found->second.standing;
}

Progress Network::progress() const {
  const std::scoped_lock lock(mutex_);
  return progress_;
}

void Network::ask(GroupRank peer) {
  const std::scoped_lock lock(mutex_);
  if (closed_ || std::exchange(peers_[peer.value()].standing.owes_answer, true)) return;
  post(peer.value(), {LetterKind::question});
}

void Network::retire(absl::Span<const GroupRank> also) {
  const std::scoped_lock lock(mutex_);
  if (closed_ || std::exchange(retired_, true)) return;
  for (const GroupRank peer : also) peers_.try_emplace(peer.value());
  for (const auto& entry : peers_) {
    post(entry.first, {LetterKind::news});
    awaited_.insert(entry.first);
    advance(entry.first);
  }
}

void Network::close() {
  std::unique_ptr<gloo::Connections> connections;  // Destroyed after the lock is released, since its threads take it.
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  connections = std::move(connections_);
}

}  // namespace meshcomm::internal::tiered
