#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/tiered/rounds.h"
#include "meshcomm/core/strands.h"

namespace meshcomm::internal::tiered {

// Gives scratch, best in memory that the other members on this host can reach. An error has failed the group.
using AllocateScratch = std::function<absl::StatusOr<std::shared_ptr<void>>(int64_t bytes)>;

// A member's scratch in a reduction, however large the tensor.
inline constexpr int64_t kScratchBytes = 8 << 20;
// A broadcast is passed on in chunks of this size.
inline constexpr int64_t kChunkBytes = 4 << 20;
// Up to this many bytes over all members, a reduction brings the inputs to whoever needs the result.
inline constexpr int64_t kReduceWholeUpToBytes = 64 << 10;
static_assert(kReduceWholeUpToBytes / 2 < kStrandsFromBytes,
              "A host that goes in strands may keep the other of two NaNs");

// The collectives of a group that spans hosts, as rounds of messages.
//
// What every member needs enters each host once, at one member, and spreads from there through shared memory. What only
// one member needs goes straight to it. That includes the inputs of a reduction: a sum within each host first would
// send less, but its rounding would depend on where the ranks run.
class TieredCollectives {
 public:
  TieredCollectives(const Topology& topology, Rounds& rounds, GroupMonitor& monitor, AllocateScratch allocate)
      : topology_(topology), rounds_(rounds), monitor_(monitor), allocate_(std::move(allocate)) {}

  absl::Status run(const FlatOp& op);

 private:
  absl::Status broadcast(const FlatOp& op);
  absl::Status all_gather(const std::byte* own, std::byte* whole, const shm::Division& pieces);
  absl::Status gather(const FlatOp& op);
  absl::Status scatter(const FlatOp& op);
  absl::Status compare_counts(const FlatOp& op);
  absl::Status all_to_all(const FlatOp& op);
  absl::Status all_reduce(const FlatOp& op);
  absl::Status reduce(const FlatOp& op);
  absl::Status reduce_shares(const FlatOp& op, std::byte* own_result);
  void reduce_scratch(const FlatOp& op, int64_t stride, const std::byte* own, std::byte* result, int64_t bytes);
  void deal_shares(const FlatOp& op, int first, int64_t share);
  absl::Status reserve_scratch(int64_t bytes);

  // The `distance`-th member after this one. Going round from there spreads the members over each other's links.
  int after(int distance) const { return (rank_ + distance) % size_; }
  std::byte* scratch() const { return static_cast<std::byte*>(scratch_.get()); }

  const Topology& topology_;
  const int rank_ = topology_.rank(), size_ = topology_.size();
  Rounds& rounds_;
  GroupMonitor& monitor_;
  const AllocateScratch allocate_;
  shm::Division in_, out_;
  std::vector<int64_t> counts_;
  std::vector<const std::byte*> inputs_;
  std::shared_ptr<void> scratch_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace meshcomm::internal::tiered
