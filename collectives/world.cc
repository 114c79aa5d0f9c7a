#include "meshcomm/collectives/world.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/collectives/world_state.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/rendezvous/join.h"

namespace meshcomm {
namespace {

using internal::GroupAccess;
using internal::Settings;

absl::StatusOr<World> make_world(const WorldOptions& options,
                                 absl::FunctionRef<internal::Joined(const Settings&)> join) {
  MESHCOMM_ASSIGN_OR_RETURN(Settings settings, Settings::from_env());
  settings.timeout = options.timeout.value_or(settings.timeout);
  if (settings.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("WorldOptions::timeout must be above zero.");
  }
  if (options.logger != nullptr) settings.log.redirect_to(*options.logger);
  MESHCOMM_ASSIGN_OR_RETURN(auto control, join(settings));
  MESHCOMM_ASSIGN_OR_RETURN(auto state, internal::WorldState::create(std::move(control), settings, options));
  return GroupAccess::wrap(std::move(state));
}

// Frameworks' allocators throw when they run out, and a collective call must still be able to tell its peers.
absl::StatusOr<std::shared_ptr<void>> allocate_with(const Allocator& allocator, int64_t bytes, Device device,
                                                    Stream stream) {
  absl::Status failure;
  try {
    absl::StatusOr<std::shared_ptr<void>> memory = allocator(bytes, device, stream);
    if (memory.ok() && *memory != nullptr) return memory;
    failure = memory.ok() ? absl::ResourceExhaustedError("it gave a null pointer.") : memory.status();
  } catch (const std::exception& error) {
    failure = absl::ResourceExhaustedError(error.what());
  }
  return internal::with_context(
      failure, absl::StrCat("WorldOptions::allocator could not allocate ", bytes, " bytes on ", to_string(device)));
}

}  // namespace

absl::StatusOr<World> World::from_env(const WorldOptions& options) {
  return make_world(options,
                    [](const Settings& settings) { return internal::join_from_env(settings, settings.timeout); });
}

absl::StatusOr<World> World::connect(std::string_view address, GlobalRank rank, int size, const WorldOptions& options) {
  return make_world(options, [&](const Settings& settings) {
    return internal::join_at(address, rank, size, settings, settings.timeout);
  });
}

absl::StatusOr<World> World::connect(const Share& share, GlobalRank rank, int size, const WorldOptions& options) {
  return make_world(options, [&](const Settings& settings) {
    return internal::join_by_sharing(share, rank, size, settings, settings.timeout);
  });
}

GlobalRank World::rank() const { return state_ ? state_->context().control->rank() : GlobalRank(-1); }
int World::size() const { return state_ ? static_cast<int>(state_->context().hosts.size()) : 0; }
int World::local_rank() const { return state_ ? state_->context().local_rank : -1; }
int World::local_size() const { return state_ ? static_cast<int>(state_->context().local_ranks.size()) : 0; }
Device World::device() const { return state_ ? state_->context().device : Device::meta(); }
ProcessGroup World::group() const { return GroupAccess::wrap(state_ ? state_->everyone() : nullptr); }

absl::StatusOr<std::string> World::host_of(GlobalRank rank) const {
  if (!state_) return internal::empty_handle_error("World");
  if (rank.value() < 0 || rank.value() >= size()) {
    return absl::InvalidArgumentError(absl::StrCat(to_string(rank), " is out of range for a world of ", size(), "."));
  }
  return state_->context().control->members()[rank.value()].host_name;
}

absl::StatusOr<ProcessGroup> World::new_group(std::vector<GlobalRank> members) const {
  return GroupAccess::new_group(*this, std::move(members), "a group");
}

absl::StatusOr<Tensor> World::empty(Dims shape, DType dtype, Stream stream) const {
  if (!state_) return internal::empty_handle_error("World");
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t bytes, internal::checked_nbytes(shape, dtype));
  const auto allocate = [&] {
    if (state_->allocator() && bytes > 0) return allocate_with(state_->allocator(), bytes, device(), stream);
    return device().is_cuda() ? internal::allocate(bytes, device(), stream) : state_->context().allocate_shared(bytes);
  };
  MESHCOMM_ASSIGN_OR_RETURN(const std::shared_ptr<void> storage, allocate());
  return Tensor::view(storage.get(), shape, dtype, device(), {}, storage);
}

void World::abort(absl::Status cause) const {
  if (cause.ok()) cause = absl::AbortedError("no cause was given.");
  if (state_) state_->abort(cause);
}

absl::Status World::close() const { return state_ ? state_->close() : internal::empty_handle_error("World"); }

namespace internal {

World GroupAccess::wrap(std::shared_ptr<WorldState> state) {
  World world;
  world.state_ = std::move(state);
  return world;
}

World GroupAccess::world_of(const ProcessGroup& group) {
  return group.channel_ ? wrap(group.channel_->owner().shared_from_this()) : World();
}

absl::StatusOr<ProcessGroup> GroupAccess::new_group(const World& world, std::vector<GlobalRank> members,
                                                    std::string name, uint64_t fingerprint) {
  if (!world.state_) return empty_handle_error("World");
  MESHCOMM_ASSIGN_OR_RETURN(auto channel, world.state_->new_channel(std::move(members), std::move(name), fingerprint));
  return wrap(std::move(channel));
}

ProcessGroup GroupAccess::transfer_group(const World& world) { return wrap(world.state_->transfers()); }
uint64_t GroupAccess::identity(const World& world) {
  return hash_text(world.state_->context().control->members()[0].socket_name);
}
absl::Span<const int> GroupAccess::hosts(const World& world) { return world.state_->context().hosts; }
Traffic GroupAccess::traffic(const World& world) { return world.state_->traffic(); }

}  // namespace internal
}  // namespace meshcomm
