#include "meshcomm/backends/tiered/tiered_collectives.h"

#include <algorithm>

#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/reduction.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::tiered {
namespace {

constexpr int64_t kAlignment = 64;
// Many members do not cut a tensor finer than this. Some then have no share.
constexpr int64_t kSmallestShareBytes = 4 << 10;

void copy_own_piece(std::byte* to, const std::byte* from, int64_t bytes) {
  if (bytes > 0 && to != from) copy_bytes(to, from, bytes);
}

int64_t even_share(const FlatOp& op, int members) {
  return round_up(std::max(ceil_div(op.bytes(), members), kSmallestShareBytes), kAlignment) / size_of(op.dtype);
}

}  // namespace

absl::Status TieredCollectives::run(const FlatOp& op) {
  // With no root, a member hears from all before it returns, and so knows that they agree.
  rounds_.stamp(op.fingerprint, has_root(op.kind));
  in_.assign(op, op.in_counts);
  out_.assign(op, op.out_counts);
  switch (op.kind) {
    case OpKind::broadcast:
      return broadcast(op);
    case OpKind::all_reduce:
      return all_reduce(op);
    case OpKind::reduce:
      return reduce(op);
    case OpKind::reduce_scatter:
      return reduce_shares(op, op.out);
    case OpKind::all_to_all:
      return all_to_all(op);
    case OpKind::gather:
      return gather(op);
    case OpKind::scatter:
      return scatter(op);
    default:  // A barrier gathers nothing.
      return all_gather(op.in, op.out, out_);
  }
}

// The hosts form a tree under the root's, and each has a gateway: the root, or its leader. In each round a gateway
// receives one chunk and passes on the one before. With enough chunks the tree is a chain, so no host sends twice.
absl::Status TieredCollectives::broadcast(const FlatOp& op) {
  const int root = op.peer.value();
  const int hosts = topology_.hosts();
  const int first_host = topology_.host_of(root);
  const auto gateway = [&](int place) { return place == 0 ? root : topology_.leader_of((first_host + place) % hosts); };
  const int place = (topology_.own_host() - first_host + hosts) % hosts;
  const bool is_gateway = rank_ == gateway(place);

  const int64_t bytes = op.bytes();
  const int64_t chunks = std::max<int64_t>(ceil_div(bytes, kChunkBytes), 1);
  const int fan_out = chunks >= hosts ? 1 : 2;
  for (int64_t round = 0; round <= chunks; ++round) {
    if (const int64_t at = round * kChunkBytes; is_gateway && place > 0 && round < chunks) {
      rounds_.recv(gateway((place - 1) / fan_out), op.out + at, std::min(kChunkBytes, bytes - at));
    }
    if (const int64_t at = (round - 1) * kChunkBytes; round > 0) {
      const int64_t length = std::min(kChunkBytes, bytes - at);
      for (int child = place * fan_out + 1; is_gateway && child <= (place + 1) * fan_out && child < hosts; ++child) {
        rounds_.send(gateway(child), op.out + at, length);
      }
      rounds_.broadcast_locally(gateway(place), op.out + at, length);
    }
    MESHCOMM_RETURN_IF_ERROR(rounds_.run());
  }
  return absl::OkStatus();
}

// Each leader collects its host's pieces. The leaders then double what they have in each round (Bruck's algorithm), and
// end by giving their hosts the whole.
absl::Status TieredCollectives::all_gather(const std::byte* own, std::byte* whole, const shm::Division& pieces) {
  const int hosts = topology_.hosts();
  const int host = topology_.own_host();
  const int leader = topology_.leader_of(host);
  if (rank_ == leader) {
    copy_own_piece(whole + pieces.offset(rank_), own, pieces.bytes(rank_));
    for (const int member : topology_.local_members().subspan(1)) {
      rounds_.recv(member, whole + pieces.offset(member), pieces.bytes(member));
    }
  } else {
    rounds_.send(leader, own, pieces.bytes(rank_));
  }
  MESHCOMM_RETURN_IF_ERROR(rounds_.run());

  for (int held = 1; rank_ == leader && held < hosts; held *= 2) {
    const auto append_hosts_from = [&](int first) {
      for (int next = first; next < first + std::min(held, hosts - held); ++next) {
        for (const int member : topology_.members_on(next % hosts)) {
          rounds_.append(whole + pieces.offset(member), pieces.bytes(member));
        }
      }
    };
    rounds_.send(topology_.leader_of((host + hosts - held) % hosts), nullptr, 0);
    append_hosts_from(host);
    rounds_.recv(topology_.leader_of((host + held) % hosts), nullptr, 0);
    append_hosts_from(host + held);
    MESHCOMM_RETURN_IF_ERROR(rounds_.run());
  }
  rounds_.broadcast_locally(leader, whole, pieces.offset(size_));
  return rounds_.run();
}

absl::Status TieredCollectives::gather(const FlatOp& op) {
  if (rank_ != op.peer.value()) {
    rounds_.send(op.peer.value(), op.in, op.bytes());
    return rounds_.run();
  }
  copy_own_piece(op.out + out_.offset(rank_), op.in, op.bytes());
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = after(distance);
    rounds_.recv(peer, op.out + out_.offset(peer), out_.bytes(peer));
  }
  return rounds_.run();
}

absl::Status TieredCollectives::scatter(const FlatOp& op) {
  if (rank_ != op.peer.value()) {
    rounds_.recv(op.peer.value(), op.out, op.bytes());
    return rounds_.run();
  }
  copy_own_piece(op.out, op.in + in_.offset(rank_), op.bytes());
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = after(distance);
    rounds_.send(peer, op.in + in_.offset(peer), in_.bytes(peer));
  }
  return rounds_.run();
}

// The fingerprint of an uneven all_to_all cannot cover the counts, which differ from member to member.
absl::Status TieredCollectives::compare_counts(const FlatOp& op) {
  counts_.assign(op.out_counts.begin(), op.out_counts.end());
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = after(distance);
    rounds_.send(peer, reinterpret_cast<const std::byte*>(&op.out_counts[peer]), sizeof(int64_t));
    rounds_.recv(peer, reinterpret_cast<std::byte*>(&counts_[peer]), sizeof(int64_t));
  }
  MESHCOMM_RETURN_IF_ERROR(rounds_.run());
  for (int member = 0; member < size_; ++member) {
    if (counts_[member] == op.in_counts[member]) continue;
    return monitor_.report_unequal_counts(GroupRank(member), op.in_counts[member], counts_[member]);
  }
  return absl::OkStatus();
}

absl::Status TieredCollectives::all_to_all(const FlatOp& op) {
  if (!op.in_counts.empty()) MESHCOMM_RETURN_IF_ERROR(compare_counts(op));
  copy_own_piece(op.out + out_.offset(rank_), op.in + in_.offset(rank_), in_.bytes(rank_));
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = after(distance);
    rounds_.send(peer, op.in + in_.offset(peer), in_.bytes(peer));
    rounds_.recv(peer, op.out + out_.offset(peer), out_.bytes(peer));
  }
  return rounds_.run();
}

absl::Status TieredCollectives::all_reduce(const FlatOp& op) {
  const int64_t bytes = op.bytes();
  if (bytes * size_ <= kReduceWholeUpToBytes) {
    MESHCOMM_RETURN_IF_ERROR(reserve_scratch(bytes * size_));
    MESHCOMM_RETURN_IF_ERROR(all_gather(op.in, scratch(), out_));
    reduce_scratch(op, bytes, op.in, op.out, bytes);
    return absl::OkStatus();
  }
  deal_shares(op, 0, even_share(op, size_));
  std::byte* const own_result = op.out + in_.offset(rank_);
  MESHCOMM_RETURN_IF_ERROR(reduce_shares(op, own_result));
  return all_gather(own_result, op.out, in_);
}

absl::Status TieredCollectives::reduce(const FlatOp& op) {
  const int root = op.peer.value();
  const bool is_small = op.bytes() * size_ <= kReduceWholeUpToBytes;
  deal_shares(op, is_small ? root : 0, is_small ? op.count : even_share(op, size_));
  return reduce_shares(op, rank_ == root ? op.out + in_.offset(rank_) : nullptr);
}

// Cuts the input into shares of `share` elements, for the members from `first` on, as far as it goes.
void TieredCollectives::deal_shares(const FlatOp& op, int first, int64_t share) {
  counts_.assign(size_, 0);
  for (int member = first; member < size_; ++member) {
    counts_[member] = std::clamp<int64_t>(op.count - (member - first) * share, 0, share);
  }
  in_.assign(op, counts_);
}

// Each member reduces its share of every input, a chunk at a time. In a `reduce` it then sends the chunk to the root.
absl::Status TieredCollectives::reduce_shares(const FlatOp& op, std::byte* own_result) {
  const int root = op.peer.value();
  const int64_t chunk =
      std::max(std::min(kScratchBytes / size_, round_up(in_.largest(), kAlignment)) / kAlignment, int64_t{1}) *
      kAlignment;
  if (in_.bytes(rank_) > 0) MESHCOMM_RETURN_IF_ERROR(reserve_scratch(chunk * size_));
  const auto slot = [&](int member) { return in_.bytes(rank_) > 0 ? scratch() + member * chunk : nullptr; };

  for (int64_t at = 0; at == 0 || at < in_.largest(); at += chunk) {
    const auto length = [&](int member) { return std::clamp<int64_t>(in_.bytes(member) - at, 0, chunk); };
    const auto start = [&](int member) { return in_.offset(member) + std::min(at, in_.bytes(member)); };
    // Whoever returns a result hears from all, even if it is empty.
    const auto takes_part = [&](int member) {
      return length(member) > 0 ||
             (at == 0 && (op.kind == OpKind::reduce_scatter || (op.kind == OpKind::reduce && member == root)));
    };
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = after(distance);
      if (takes_part(peer)) rounds_.send(peer, op.in + start(peer), length(peer));
      if (takes_part(rank_)) rounds_.recv(peer, slot(peer), length(rank_));
    }
    MESHCOMM_RETURN_IF_ERROR(rounds_.run());

    const bool passes_on = op.kind == OpKind::reduce && rank_ != root;
    if (length(rank_) > 0) {
      reduce_scratch(op, chunk, op.in + start(rank_), passes_on ? slot(rank_) : own_result + at, length(rank_));
      if (passes_on) rounds_.send(root, slot(rank_), length(rank_));
    }
    for (int distance = 1; op.kind == OpKind::reduce && rank_ == root && distance < size_; ++distance) {
      const int peer = after(distance);
      if (length(peer) > 0) rounds_.recv(peer, op.out + start(peer), length(peer));
    }
    MESHCOMM_RETURN_IF_ERROR(rounds_.run());
  }
  return absl::OkStatus();
}

// The peers' inputs lie `stride` bytes apart in the scratch, in group order.
void TieredCollectives::reduce_scratch(const FlatOp& op, int64_t stride, const std::byte* own, std::byte* result,
                                       int64_t bytes) {
  inputs_.clear();
  for (int member = 0; member < size_; ++member) inputs_.push_back(member == rank_ ? own : scratch() + member * stride);
  reduce_on_cpu({inputs_, {&result, 1}, bytes / size_of(op.dtype), op.dtype, op.reduce});
}

absl::Status TieredCollectives::reserve_scratch(int64_t bytes) {
  if (bytes <= scratch_bytes_) return absl::OkStatus();
  scratch_.reset();
  MESHCOMM_ASSIGN_OR_RETURN(scratch_, allocate_(bytes));
  scratch_bytes_ = bytes;
  return absl::OkStatus();
}

}  // namespace meshcomm::internal::tiered
