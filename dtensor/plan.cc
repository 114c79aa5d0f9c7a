#include "meshcomm/dtensor/plan.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/dtensor/route.h"

namespace meshcomm {
namespace {

using internal::Parcel;
using internal::Pattern;
using internal::Route;
using internal::Stage;

struct Payload {
  int64_t sent = 0, received = 0;
};

int64_t bytes_of(const Route& route, const Parcel& parcel) { return numel_of(parcel.region) * size_of(route.dtype); }

int64_t bytes_with_others(const Route& route, const std::vector<Parcel>& parcels) {
  int64_t bytes = 0;
  for (const Parcel& parcel : parcels) bytes += parcel.peer == route.rank ? 0 : bytes_of(route, parcel);
  return bytes;
}

Payload payload_of(const Route& route, const Stage& stage) {
  const int64_t others = stage.grid().count(stage.dims) - 1;
  const Payload direct{bytes_with_others(route, stage.sends), bytes_with_others(route, stage.receives)};
  switch (stage.pattern) {
    case Pattern::all_gather:
      return {others * bytes_of(route, stage.sends[0]), direct.received};
    case Pattern::reduce_scatter:
      return {direct.sent, others * bytes_of(route, stage.receives[0])};
    case Pattern::all_reduce: {
      const int64_t each_way = 2 * others * bytes_of(route, stage.sends[0]) / (others + 1);
      return {each_way, each_way};
    }
    case Pattern::broadcast:
      return stage.receives[0].peer == route.rank ? Payload{others * bytes_of(route, stage.receives[0]), 0} : direct;
    default:
      return direct;
  }
}

Payload payload_of(const Route* route) {
  Payload total;
  if (route == nullptr) return total;
  for (const Stage& stage : route->stages) {
    const Payload payload = payload_of(*route, stage);
    total.sent += payload.sent;
    total.received += payload.received;
  }
  return total;
}

// "[0:4+8:10,0:3]"
std::string describe(const internal::Region& region) {
  const auto run = [](std::string* out, const internal::Run& one) { absl::StrAppend(out, one.offset, ":", one.end()); };
  const auto dim = [&](std::string* out, const internal::Runs& runs) { *out += absl::StrJoin(runs, "+", run); };
  return absl::StrCat("[", absl::StrJoin(region, ",", dim), "]");
}

std::string describe_collective(const Route& route, const Stage& stage) {
  constexpr const char* kNames[] = {"", "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "broadcast"};
  const internal::Grid& grid = stage.grid();
  std::string text = kNames[static_cast<int>(stage.pattern)];
  if (!stage.folds.empty()) absl::StrAppend(&text, " (", to_string(stage.folds[0].op), ")");
  if (stage.pattern == Pattern::broadcast) absl::StrAppend(&text, " from rank ", stage.receives[0].peer.value());
  const auto name = [&](std::string* out, int dim) { *out += grid.dims()[dim].name; };
  const Payload payload = payload_of(route, stage);
  return absl::StrCat(text, " over ", absl::StrJoin(stage.dims, ",", name), " (ranks ",
                      internal::list_ranks(grid.ranks_along(stage.dims, *grid.position(route.rank))), "): send ",
                      payload.sent, " B, receive ", payload.received, " B\n");
}

std::string describe_exchange(const Route& route, const Stage& stage) {
  std::string text;
  if (stage.blank) absl::StrAppend(&text, "fill with the identity of ", to_string(*stage.blank), "\n");
  const auto add = [&](const char* verb, const Parcel& parcel, const char* preposition) {
    absl::StrAppend(&text, verb, describe(parcel.region), preposition, parcel.peer.value(), ": ",
                    bytes_of(route, parcel), " B\n");
  };
  for (const Parcel& parcel : stage.sends) {
    if (parcel.peer != route.rank) add("send ", parcel, " to rank ");
  }
  for (const Parcel& parcel : stage.receives) {
    if (parcel.peer == route.rank) {
      absl::StrAppend(&text, "keep ", describe(parcel.region), "\n");
    } else {
      add("receive ", parcel, " from rank ");
    }
  }
  if (stage.receives.empty()) return text;
  for (const internal::Fold& fold : stage.folds) {
    absl::StrAppend(&text, "reduce (", to_string(fold.op), ") ", fold.count, " terms of each element\n");
  }
  return text;
}

}  // namespace

absl::StatusOr<Plan> Plan::create(const Layout& from, const Layout& to, DType dtype, GlobalRank rank) {
  if (from.grid().ranks().empty() || to.grid().ranks().empty()) return internal::empty_handle_error("Layout");
  if (from.shape() != to.shape()) {
    return absl::InvalidArgumentError(absl::StrCat("Plan::create: the layouts are of different shapes, ",
                                                   to_string(from.shape()), " and ", to_string(to.shape()), "."));
  }
  MESHCOMM_RETURN_IF_ERROR(internal::check_dtype(from, dtype));
  MESHCOMM_RETURN_IF_ERROR(internal::check_dtype(to, dtype));
  Plan plan;
  plan.route_ = std::make_shared<const Route>(Route{rank, dtype, internal::plan_stages(from, to, rank, {{}})});
  return plan;
}

int64_t Plan::bytes_sent() const { return payload_of(route_.get()).sent; }
int64_t Plan::bytes_received() const { return payload_of(route_.get()).received; }

std::string Plan::explain() const {
  std::string text;
  for (const Stage& stage : route_ ? route_->stages : absl::Span<const Stage>()) {
    text +=
        stage.pattern == Pattern::exchange ? describe_exchange(*route_, stage) : describe_collective(*route_, stage);
  }
  return text.empty() ? "nothing to do\n" : text;
}

}  // namespace meshcomm
