#include "tests/simulator/exchange.h"

#include <fcntl.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace meshcomm::simulator {
namespace {

constexpr int kMaxRanks = Exchange::kMaxRanks;
constexpr int64_t kSlotBytes = int64_t{1} << 37;
constexpr int64_t kResultSlot = 1;
constexpr int64_t input_slot(int rank, uint64_t number) { return 2 + 2 * rank + static_cast<int>(number % 2); }
constexpr int64_t pair_slot(int from, int to) { return input_slot(kMaxRanks, 0) + from * kMaxRanks + to; }

struct UniqueId {
  FileAddress file, makers_doorbell;
};

enum class Presence { absent, claimed, present, ended, aborted };

// The latest kKept collectives of a rank are remembered; `number` is 0 while an entry is being written.
struct Issued {
  static constexpr size_t kKept = 32, kMaxOthers = 15;
  std::atomic<uint64_t> number;
  std::array<Progress, kMaxOthers> others;
};

struct Member {
  std::atomic<Presence> presence;
  FileAddress doorbell;
  size_t host;
  int gpu, version;
  std::atomic<bool> wants_collectives;
  Signature posted[2];
};

struct Pair {
  std::atomic<bool> wants_send, wants_recv;
  std::atomic<Exchange::Directions> first_use;  // The sender's.
  std::atomic<uint64_t> sent, received;
  Signature posted;
};

flock lock_on_byte(int rank) { return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1}; }

// Whether the work may go on, to give garbage.
bool report_mismatch(const std::string& what) {
  if (machine().options.mismatch == Mismatch::violation) violation("ranks disagree: ", what);
  return machine().options.mismatch == Mismatch::garbage;
}

std::string side_by_side(int first_rank, const Signature& first, int second_rank, const Signature& second) {
  return absl::StrCat("rank ", first_rank, " called ", first.describe(), " and rank ", second_rank, " called ",
                      second.describe());
}

void poison(std::byte* bytes, int64_t count) { std::fill_n(bytes, count, std::byte{kPoison}); }

// Ids made here that some rank has yet to use. As in NCCL, an id lasts until all have checked in.
std::map<uint64_t, FileDescriptor>& open_ids() {
  static auto& ids = *new std::map<uint64_t, FileDescriptor>;
  return ids;
}

}  // namespace

struct Exchange::Header {
  std::atomic<int> size, checked_in;
  std::atomic<uint64_t> arrivals, finished;
  std::atomic<uint64_t> mismatched;  // The last collective on which ranks disagreed.
  std::atomic<bool> has_child_id;
  ncclUniqueId child_id;
  Member members[kMaxRanks];
  Issued issued[kMaxRanks][Issued::kKept];
  Pair pairs[kMaxRanks][kMaxRanks];
};

ncclUniqueId Exchange::create_id() {
  const UniqueId fields{create_memory_file(pair_slot(kMaxRanks, 0) * kSlotBytes), machine().doorbell_address};
  open_ids().emplace(fields.file.nonce, FileDescriptor(fields.file.descriptor));
  ncclUniqueId id{};
  std::memcpy(id.internal, &fields, sizeof(fields));
  return id;
}

Exchange::Exchange(FileDescriptor file, uint64_t nonce, int rank, int size)
    : file_(std::move(file)),
      header_(std::static_pointer_cast<Header>(map_memory_file(file_.get(), sizeof(Header)))),
      nonce_(nonce),
      rank_(rank),
      size_(size) {}

std::unique_ptr<Exchange> Exchange::join(const ncclUniqueId& id, int rank, int size, int gpu) {
  if (size > kMaxRanks) violation("it plays at most ", kMaxRanks, " ranks, not ", size);
  UniqueId fields{};
  std::memcpy(&fields, id.internal, sizeof(fields));
  FileDescriptor file = open_memory_file(fields.file);
  if (!file.valid()) {
    if (Doorbell(fields.makers_doorbell).is_mute()) return nullptr;
    violation("a unique id was used for a second communicator");
  }
  std::unique_ptr<Exchange> self(new Exchange(std::move(file), fields.file.nonce, rank, size));
  Header& header = *self->header_;
  int agreed = 0;
  if (!header.size.compare_exchange_strong(agreed, size) && agreed != size) {
    violation("rank ", rank, " was given ", size, " for nranks, and another rank ", agreed);
  }
  Member& member = header.members[rank];
  if (member.presence.exchange(Presence::claimed) != Presence::absent)
    violation("rank ", rank, " of a unique id was taken twice");
  flock lock = lock_on_byte(rank);
  if (fcntl(self->file_.get(), F_OFD_SETLK, &lock) != 0) violation("cannot lock a memory file: ", std::strerror(errno));
  const char* const host = std::getenv("NCCL_HOSTID");
  utsname system = {};
  uname(&system);
  member.doorbell = machine().doorbell_address;
  member.host = std::hash<std::string>()(host ? host : system.nodename);
  member.gpu = gpu;
  member.version = machine().options.nccl_version;
  member.presence = Presence::present;
  if (++header.checked_in == size) self->ring_all();
  return self;
}

std::optional<std::string> Exchange::poll_members() {
  if (header_->checked_in < size_) return std::nullopt;
  open_ids().erase(nonce_);
  for (int first = 0; first < size_; ++first) {
    for (int second = first + 1; second < size_; ++second) {
      const Member& one = header_->members[first];
      const Member& other = header_->members[second];
      if (one.version != other.version)
        return absl::StrCat("ranks ", first, " and ", second, " run different versions");
      if (one.host == other.host && one.gpu == other.gpu) {
        return absl::StrCat("Duplicate GPU: ranks ", first, " and ", second, " are both on GPU ", one.gpu);
      }
    }
  }
  return "";
}

std::optional<ncclUniqueId> Exchange::child_id() {
  if (rank_ == 0 && !header_->has_child_id) {
    header_->child_id = create_id();
    header_->has_child_id = true;
    ring_all();
  }
  return header_->has_child_id ? std::optional(header_->child_id) : std::nullopt;
}

bool Exchange::request_connection(const Signature& call) {
  if (call.verb == Verb::all_to_all) {  // It is made of sends and recvs, and uses their connections.
    for (int peer = 0; peer < size_; ++peer) {
      compare_first_use(peer, {.sends = true, .receives = true});
      header_->pairs[rank_][peer].wants_send = header_->pairs[peer][rank_].wants_recv = true;
    }
  }
  if (!call.is_point_to_point()) {
    if (header_->members[rank_].wants_collectives.exchange(true)) return false;
    if (is_connected(call)) ring_all();
    return true;
  }
  auto& pairs = header_->pairs;
  std::atomic<bool>& wanted =
      call.verb == Verb::send ? pairs[rank_][call.root].wants_send : pairs[call.root][rank_].wants_recv;
  if (wanted.exchange(true) || call.root == rank_) return false;
  ring(call.root);
  return true;
}

bool Exchange::is_connected(const Signature& call) const {
  if (call.verb == Verb::send) return header_->pairs[rank_][call.root].wants_recv;
  if (call.verb == Verb::recv) return header_->pairs[call.root][rank_].wants_send;
  return variable_is("NCCL_RUNTIME_CONNECT", "0") ||
         std::all_of(header_->members, header_->members + size_,
                     [](const Member& member) { return member.wants_collectives.load(); });
}

void Exchange::compare_first_use(int peer, Directions directions) {
  const auto is_set = [](Directions some) { return some.sends || some.receives; };
  std::atomic<Directions>& mine = header_->pairs[rank_][peer].first_use;
  if (peer == rank_ || is_set(mine)) return;
  mine = directions;
  const Directions theirs = header_->pairs[peer][rank_].first_use;
  if (!is_set(theirs) || (theirs.sends == directions.receives && theirs.receives == directions.sends)) return;
  report_mismatch(
      absl::StrCat("the first sends and recvs between ranks ", rank_, " and ", peer, " connect different directions"));
}

void Exchange::compare_order(uint64_t number, const std::vector<Progress>& others) {
  Issued& mine = header_->issued[rank_][number % Issued::kKept];
  mine.number = 0;
  mine.others = {};
  std::copy_n(others.begin(), std::min(others.size(), Issued::kMaxOthers), mine.others.begin());
  mine.number = number;
  for (int peer = 0; peer < size_; ++peer) {
    const Issued& theirs = header_->issued[peer][number % Issued::kKept];
    if (theirs.number != number) continue;
    const auto seen = theirs.others;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (theirs.number != number) continue;
    for (const Progress& their : seen) {
      const auto own = std::ranges::find(others, their.communicator, &Progress::communicator);
      if (own == others.end() || own->collectives == their.collectives) continue;
      report_mismatch(absl::StrCat("ranks ", rank_, " and ", peer, " order two communicators differently: collective ",
                                   number, " of this one follows ", own->collectives, " and ", their.collectives,
                                   " of the other"));
    }
  }
}

Step Exchange::start(const Transfer& transfer) {
  if (transfer.signature.verb == Verb::send) return start_send(transfer);
  return transfer.signature.verb == Verb::recv ? start_recv(transfer) : start_collective(transfer);
}

Step Exchange::start_collective(const Transfer& transfer) {
  return [this, transfer, number = uint64_t{0}]() mutable {
    const Signature& call = transfer.signature;
    if (number == 0) {
      number = ++collectives_;
      header_->members[rank_].posted[number % 2] = call;
      write_slot(input_slot(rank_, number), transfer.in, call.in_bytes(rank_, size_));
      // NCCL only reads the root's buffer of a broadcast in place.
      const bool only_reads = call.verb == Verb::broadcast && call.root == rank_ && transfer.in == transfer.out;
      if (!only_reads) poison(transfer.out, call.out_bytes(rank_, size_));
      if (++header_->arrivals == number * size_) finish_collective(number);
    }
    if (header_->finished < number) return false;
    if (header_->mismatched == number) {
      poison(transfer.out, call.out_bytes(rank_, size_));
      return machine().options.mismatch == Mismatch::garbage;
    }
    collect(transfer, number);
    return true;
  };
}

void Exchange::finish_collective(uint64_t number) {
  const Signature& call = header_->members[0].posted[number % 2];
  for (int rank = 1; rank < size_; ++rank) {
    const Signature& other = header_->members[rank].posted[number % 2];
    if (other == call) continue;
    report_mismatch(side_by_side(0, call, rank, other));
    header_->mismatched = number;
  }
  if (call.reduces() && header_->mismatched != number) {
    std::vector<int> order(size_);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937_64(machine().options.seed + call.count));
    constexpr int64_t kChunkBytes = 256 << 10;
    const int64_t bytes = call.in_bytes(rank_, size_);
    std::vector<std::byte> input(std::min(bytes, kChunkBytes));
    std::vector<std::byte> total(bytes);
    for (int64_t offset = 0; offset < bytes; offset += kChunkBytes) {
      const int64_t chunk = std::min(kChunkBytes, bytes - offset);
      for (int hop = 0; hop < size_; ++hop) {
        read_slot(input_slot(order[hop], number), offset, input.data(), chunk);
        accumulate(total.data() + offset, input.data(), chunk, call, hop, size_);
      }
    }
    write_slot(kResultSlot, total.data(), bytes);
  }
  header_->finished = number;
  ring_all();
}

void Exchange::collect(const Transfer& transfer, uint64_t number) {
  const Signature& call = transfer.signature;
  const int64_t block = call.block_bytes();
  const bool takes_own_block =
      call.verb == Verb::reduce_scatter || call.verb == Verb::all_to_all || call.verb == Verb::scatter;
  const bool has_one_source = call.verb == Verb::broadcast || call.verb == Verb::scatter;
  for (int piece = 0; piece * block < call.out_bytes(rank_, size_); ++piece) {
    const int64_t slot = call.reduces() ? kResultSlot : input_slot(has_one_source ? call.root : piece, number);
    read_slot(slot, takes_own_block ? rank_ * block : 0, transfer.out + piece * block, block);
  }
}

Step Exchange::start_send(const Transfer& transfer) {
  return [this, transfer, is_posted = false]() mutable {
    const int peer = transfer.signature.root;
    Pair& pair = header_->pairs[rank_][peer];
    if (!std::exchange(is_posted, true)) {
      pair.posted = transfer.signature;
      write_slot(pair_slot(rank_, peer), transfer.in, transfer.signature.block_bytes());
      ++pair.sent;
      ring(peer);
    }
    return pair.received == pair.sent;
  };
}

Step Exchange::start_recv(const Transfer& transfer) {
  return [this, transfer] {
    const Signature& call = transfer.signature;
    Pair& pair = header_->pairs[call.root][rank_];
    if (pair.received == pair.sent) return false;
    if (pair.posted.count == call.count && pair.posted.dtype == call.dtype && pair.posted.is_replay == call.is_replay) {
      read_slot(pair_slot(call.root, rank_), 0, transfer.out, call.block_bytes());
    } else if (report_mismatch(side_by_side(call.root, pair.posted, rank_, call))) {
      poison(transfer.out, call.block_bytes());
    } else {
      return false;
    }
    ++pair.received;
    ring(call.root);
    return true;
  };
}

bool Exchange::is_alive(int rank) const {
  flock lock = lock_on_byte(rank);
  return rank == rank_ || (fcntl(file_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

std::optional<int> Exchange::lost_neighbour() const {
  for (int peer = 0; peer < size_; ++peer) {
    const bool is_in_ring = (peer + 1) % size_ == rank_ || (rank_ + 1) % size_ == peer;
    if (!is_in_ring && !header_->pairs[rank_][peer].wants_send && !header_->pairs[peer][rank_].wants_recv) continue;
    // Read again after the lock is tested, since a rank that ends cleanly says so before it lets go.
    const std::atomic<Presence>& presence = header_->members[peer].presence;
    if (presence == Presence::aborted ||
        (presence == Presence::present && !is_alive(peer) && presence == Presence::present)) {
      return peer;
    }
  }
  return std::nullopt;
}

void Exchange::announce_end(bool is_abort) {
  header_->members[rank_].presence = is_abort ? Presence::aborted : Presence::ended;
  if (have_all_ended()) ring_all();
}

bool Exchange::have_all_ended() const {
  for (int peer = 0; peer < size_; ++peer) {
    const Presence presence = header_->members[peer].presence;
    if (presence < Presence::present || (presence == Presence::present && is_alive(peer))) return false;
  }
  return true;
}

void Exchange::ring_all() {
  for (int rank = 0; rank < size_; ++rank) ring(rank);
}

void Exchange::ring(int rank) { doorbells_.try_emplace(rank, header_->members[rank].doorbell).first->second.ring(); }

void Exchange::write_slot(int64_t slot, const std::byte* from, int64_t bytes) {
  for (int64_t done = 0, moved = 0; done < bytes; done += moved) {
    moved = pwrite(file_.get(), from + done, bytes - done, slot * kSlotBytes + done);
    if (moved <= 0) violation("cannot write to a memory file: ", std::strerror(errno));
  }
}

void Exchange::read_slot(int64_t slot, int64_t offset, std::byte* to, int64_t bytes) {
  for (int64_t done = 0, moved = 0; done < bytes; done += moved) {
    moved = pread(file_.get(), to + done, bytes - done, slot * kSlotBytes + offset + done);
    if (moved <= 0) violation("cannot read from a memory file: ", std::strerror(errno));
  }
}

}  // namespace meshcomm::simulator
