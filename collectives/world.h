#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshcomm/collectives/process_group.h"

namespace spdlog {
class logger;
}

namespace meshcomm {
namespace internal {
class WorldState;
}

// Gives `bytes` of memory, never 0, on `device`; dropping the result frees it. Any thread may do either. On a GPU the
// memory is for work on `stream`, and may be dropped while that is still queued, as with cudaFreeAsync.
using Allocator = std::function<absl::StatusOr<std::shared_ptr<void>>(int64_t bytes, Device device, Stream stream)>;

struct WorldOptions {
  std::optional<Device> device = {};           // Unset: a GPU by rank within the host if there is one, else the CPU.
  std::optional<absl::Duration> timeout = {};  // Unset: MESHCOMM_TIMEOUT, else 10 minutes.
  // The world keeps copies of these two, so they need last only until it is made.
  const Allocator* allocator = nullptr;  // Behind World::empty. Null: the library's own.
  spdlog::logger* logger = nullptr;      // Takes the lines that MESHCOMM_LOG lets through. Null: standard error.
};

// All the ranks of one job. A process may be in several worlds; there is no global one. Groups and meshes keep their
// world open, so handles may be dropped in any order.
class World {
 public:
  World() = default;

  // Under `meshcomm run`, or wherever RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set. Otherwise a world of one.
  static absl::StatusOr<World> from_env(const WorldOptions& options = {});
  // By hand, from processes or threads. Rank 0 listens at `address` ("host:port").
  static absl::StatusOr<World> connect(std::string_view address, GlobalRank rank, int size,
                                       const WorldOptions& options = {});
  // With no agreed port. `share` returns rank 0's argument on every rank, by MPI or the caller's own store.
  using Share = std::function<absl::StatusOr<std::string>(std::string)>;
  static absl::StatusOr<World> connect(const Share& share, GlobalRank rank, int size, const WorldOptions& options = {});

  GlobalRank rank() const;
  int size() const;
  int local_rank() const;  // Among the ranks on this host, in global order.
  int local_size() const;
  absl::StatusOr<std::string> host_of(GlobalRank rank) const;
  Device device() const;
  ProcessGroup group() const;
  // Collective over `members`, whose order is kept. Each call makes an independent channel.
  absl::StatusOr<ProcessGroup> new_group(std::vector<GlobalRank> members) const;
  // A tensor on device(), in the memory that this world's backends move fastest, or in that of
  // WorldOptions::allocator. It may outlive the world.
  absl::StatusOr<Tensor> empty(Dims shape, DType dtype, Stream stream = nullptr) const;

  // Ends every wait, here and on the other ranks, with `cause`. Any thread may call it.
  void abort(absl::Status cause) const;
  // Finishes what is in flight and reports any failure not yet seen. Dropping the last handle does the same.
  absl::Status close() const;

 private:
  friend struct internal::GroupAccess;
  std::shared_ptr<internal::WorldState> state_;
};

}  // namespace meshcomm
