#include "meshcomm/tools/nodes.h"

#include <sys/eventfd.h>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/join.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {
namespace {

// The ranks of this world are launchers, so its errors are put in their terms.
std::string about_nodes(const absl::Status& status) {
  return absl::StrReplaceAll(status.message(), {{"global rank", "node"},
                                                {"rank 0", "node 0"},
                                                {"ranks ", "nodes "},
                                                {"own rank", "own --node-rank"},
                                                {"the world's size", "--nnodes"},
                                                {"the world", "the job"}});
}

absl::Status meeting_error(const absl::Status& status) { return absl::UnavailableError(about_nodes(status)); }

absl::StatusOr<std::string> receive_from(ControlPlane& plane, int node, const char* topic, absl::Time deadline) {
  auto message = plane.receive(GlobalRank(node), topic, deadline, [] { return absl::OkStatus(); });
  if (!message.ok()) return meeting_error(message.status());
  return std::move(message->payload);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Nodes>> Nodes::meet(const JobSpec& spec) {
  Settings settings;
  if (spec.node_count > 1) {
    MESHCOMM_ASSIGN_OR_RETURN(settings, Settings::from_env());
  }
  FileDescriptor doorbell(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!doorbell.valid()) return resource_error("watch for the other nodes");
  const Launch launch = {.rank = spec.node_rank,
                         .size = spec.node_count,
                         .host = spec.master_address,
                         .port = spec.master_port,
                         .job = "launchers"};
  Joined plane = join_launch(launch, settings, settings.timeout);
  if (!plane.ok()) return meeting_error(plane.status());
  auto nodes = std::make_unique<Nodes>(*std::move(plane), std::move(doorbell));
  MESHCOMM_RETURN_IF_ERROR(nodes->take_seat(spec, absl::Now() + settings.timeout));
  return nodes;
}

Nodes::Nodes(std::unique_ptr<ControlPlane> plane, FileDescriptor doorbell)
    : doorbell_(std::move(doorbell)), plane_(std::move(plane)) {
  plane_->start({.on_notice = [this](GlobalRank, const std::string& notice) { post(notice); },
                 .on_departure =
                     [this](GlobalRank node) {
                       // Any other may just have had its verdict sooner.
                       if (!is_hub() && node != GlobalRank(0)) return;
                       post(make_notice(Kind::loss, "the launcher of " + about_nodes(plane_->peer_status(node))));
                     }});
}

absl::Status Nodes::take_seat(const JobSpec& spec, absl::Time deadline) {
  plane_->send(GlobalRank(0), "offer", {Encoder().number(spec.size).number(spec.max_restarts).take()});
  if (const absl::Status dealt = is_hub() ? deal_seats(spec, deadline) : absl::OkStatus(); !dealt.ok()) {
    for (int node = 0; node < spec.node_count; ++node) {
      plane_->send(GlobalRank(node), "seating", {Encoder().status(dealt).take()});
    }
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::string reply, receive_from(*plane_, 0, "seating", deadline));
  Decoder fields(reply);
  MESHCOMM_RETURN_IF_ERROR(fields.status());
  seating_ = {static_cast<int>(fields.number()), static_cast<int>(fields.number()), fields.text(), fields.text()};
  return absl::OkStatus();
}

absl::Status Nodes::deal_seats(const JobSpec& spec, absl::Time deadline) {
  std::vector<int> first_ranks = {0};
  for (int node = 0; node < spec.node_count; ++node) {
    MESHCOMM_ASSIGN_OR_RETURN(const std::string offer, receive_from(*plane_, node, "offer", deadline));
    Decoder fields(offer);
    first_ranks.push_back(first_ranks.back() + fields.number(kMaxJobSize));
    if (const int restarts = fields.number(); restarts != spec.max_restarts) {
      return absl::InvalidArgumentError(absl::StrCat("--max-restarts is ", spec.max_restarts, " on node 0 and ",
                                                     restarts, " on node ", node, ". Give all nodes the same."));
    }
  }
  if (first_ranks.back() > kMaxWorldSize) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the nodes have ", first_ranks.back(), " ranks in all, above the limit of ", kMaxWorldSize, "."));
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::string run_id, random_secret());
  MESHCOMM_ASSIGN_OR_RETURN(const std::string token, random_secret());
  for (int node = 0; node < spec.node_count; ++node) {
    Encoder fields;
    fields.status(absl::OkStatus()).number(first_ranks[node]).number(first_ranks.back()).text(run_id).text(token);
    plane_->send(GlobalRank(node), "seating", {fields.take()});
  }
  return absl::OkStatus();
}

std::string Nodes::make_notice(Kind kind, const std::string& body) {
  return Encoder().number(static_cast<int>(kind)).text(body).take();
}

void Nodes::raise_alarm() { plane_->notify(GlobalRank(0), make_notice(Kind::alarm, "")); }

void Nodes::report(const JobResult& result) {
  plane_->notify(GlobalRank(0), make_notice(Kind::result, result.encode()));
}

void Nodes::post(std::string notice) {
  const std::scoped_lock lock(mutex_);
  inbox_.push_back(std::move(notice));
  eventfd_write(doorbell_.get(), 1);
}

std::optional<std::string> Nodes::next_notice() {
  const std::scoped_lock lock(mutex_);
  if (inbox_.empty()) return std::nullopt;
  std::string notice = std::move(inbox_.front());
  inbox_.pop_front();
  return notice;
}

const Nodes::News& Nodes::news() {
  eventfd_t rings = 0;
  eventfd_read(doorbell_.get(), &rings);
  // What follows a verdict belongs to the next attempt.
  for (std::optional<std::string> notice; !news_.verdict && (notice = next_notice());) take(*notice);
  return news_;
}

void Nodes::take(const std::string& notice) {
  Decoder fields(notice);
  const auto kind = static_cast<Kind>(fields.number());
  const std::string body = fields.text();
  if (kind == Kind::alarm && !std::exchange(news_.alarm, true)) {
    tell_others(notice);
  } else if (kind == Kind::loss && news_.loss.empty()) {
    news_.loss = body;
    tell_others(notice);
  } else if (kind == Kind::verdict) {
    news_.verdict.emplace().add_encoded(body);
  } else if (kind == Kind::result) {
    gathered_.add_encoded(body);
    if (++results_ < plane_->members().size() || !news_.loss.empty()) return;
    results_ = 0;
    tell_others(make_notice(Kind::verdict, gathered_.encode()));
    news_.verdict = std::exchange(gathered_, {});
  }
}

void Nodes::tell_others(const std::string& notice) {
  if (!is_hub()) return;
  for (int node = 1; node < std::ssize(plane_->members()); ++node) plane_->notify(GlobalRank(node), notice);
}

}  // namespace meshcomm::internal
