#include "meshcomm/rendezvous/switchboard.h"

#include <pthread.h>

#include <algorithm>
#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <condition_variable>
#include <csignal>
#include <list>
#include <mutex>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/rendezvous/heartbeat.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

constexpr std::chrono::seconds kLeavePatience(2);  // How long a leaver waits while no byte moves.
constexpr std::chrono::milliseconds kRetryPause(5);
constexpr std::chrono::milliseconds kSilenceCheckPause(250);

// Waits on a socket that something else owns.
class Waiter {
 public:
  explicit Waiter(asio::io_context& context) : socket_(context), timer_(context) {}
  ~Waiter() { socket_.release(); }

  int attach(const FileDescriptor& socket) {
    asio::error_code error;
    socket_.assign(socket.get(), error);
    return error.value();
  }
  using Then = std::function<void(const asio::error_code&)>;
  void when_readable(Then then) { socket_.async_wait(asio::posix::descriptor_base::wait_read, std::move(then)); }
  void when_writable(Then then) { socket_.async_wait(asio::posix::descriptor_base::wait_write, std::move(then)); }
  void after_pause(Then then) {
    timer_.expires_after(kRetryPause);
    timer_.async_wait(std::move(then));
  }

 private:
  asio::posix::stream_descriptor socket_;
  asio::steady_timer timer_;
};

struct Listener {
  Listener(asio::io_context& context, FileDescriptor listening) : socket(std::move(listening)), waiter(context) {}
  FileDescriptor socket;
  Waiter waiter;
};

struct Link {
  Link(asio::io_context& context, FileDescriptor socket) : frames(std::move(socket)), waiter(context) {}
  FrameSocket frames;
  Waiter waiter;
  const std::chrono::steady_clock::time_point made = std::chrono::steady_clock::now();
  int peer = -1;         // Unknown on an accepted link until its hello.
  bool greeted = false;  // The other end's hello has come.
  bool held = false;     // It cannot be written now, and a wait is under way that will write it.
};
using LinkPtr = std::shared_ptr<Link>;

struct Peer {
  std::vector<LinkPtr> links;  // This rank sends on the first.
  bool greeted = false;
  bool gone = false;
};

class AsioSwitchboard final : public Switchboard {
 public:
  AsioSwitchboard(MemberTable table, Log log)
      : rank_(table.rank),
        members_(std::move(table.members)),
        secret_(std::move(table.secret)),
        log_(std::move(log)),
        peers_(members_.size()) {
    for (FileDescriptor* socket : {&table.local_listener, &table.network_listener}) {
      if (!socket->valid()) continue;
      const auto& listener = listeners_.emplace_back(std::make_shared<Listener>(context_, std::move(*socket)));
      if (const int error = listener->waiter.attach(listener->socket)) {
        throw std::system_error(error, std::generic_category());
      }
      serve_listener(listener);
    }
    if (!members_[rank_].address.empty()) check_for_silence();
    start_thread();
  }

  void start(Events events) override {
    std::scoped_lock lock(mutex_);
    events_ = std::move(events);
    started_ = true;
    for (auto& event : std::exchange(held_events_, {})) emit(std::move(event));
  }

  void watch(int peer) override {
    std::scoped_lock lock(mutex_);
    if (!goodbye_) link_to(peer);
  }

  void send(int peer, Frame frame) override {
    std::scoped_lock lock(mutex_);
    if (!goodbye_) send_on(link_to(peer), std::move(frame));
  }

  void leave(const absl::Status& cause, const std::string& last_notice) override {
    std::unique_lock lock(mutex_);
    admit_waiting();
    last_notice_ = last_notice;
    goodbye_ = Encoder().status(cause).take();
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_ && (is_local(peer) || !peers_[peer].links.empty())) say_goodbye(link_to(peer));
    }
    for (size_t before = SIZE_MAX; owed() != 0 && owed() < before;) {
      before = owed();
      progress_.wait_for(lock, kLeavePatience, [&] { return owed() == 0; });
    }
    close_sockets();
    lock.unlock();
    context_.stop();
    thread_.join();
  }

 private:
  void start_thread() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "meshcomm-ctl");
      const auto keep_running = asio::make_work_guard(context_);
      context_.run();
    });
  }

  // Everything below is called with `mutex_` held.

  // These three own every socket of the control plane. Pending waits hold none.
  void close_sockets() {
    listeners_.clear();
    strangers_.clear();
    for (Peer& peer : peers_) peer = {.gone = true};
  }

  // A handler that takes `step` under the lock, unless `target` has been closed by then.
  template <typename Target>
  Waiter::Then then(void (AsioSwitchboard::*step)(const std::shared_ptr<Target>&),
                    const std::shared_ptr<Target>& target) {
    return [this, step, weak = std::weak_ptr(target)](const asio::error_code&) {
      std::scoped_lock lock(mutex_);
      if (const std::shared_ptr<Target> open = weak.lock()) (this->*step)(open);
      progress_.notify_all();
    };
  }

  void emit(std::function<void()> event) {
    if (goodbye_) return;
    if (started_) {
      asio::post(context_, std::move(event));
    } else {
      held_events_.push_back(std::move(event));
    }
  }

  bool is_local(int peer) const { return members_[peer].host_id == members_[rank_].host_id; }

  // What a leaver still waits for: unsent bytes, and one for each TCP peer that has not closed.
  size_t owed() const {
    size_t total = 0;
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      const std::vector<LinkPtr>& links = peers_[peer].links;
      if (!links.empty()) total += links.front()->frames.unsent_bytes() + (is_local(peer) ? 0 : 1);
    }
    return total;
  }

  // ---- Making links

  Frame hello_for(int peer) const {
    return {FrameKind::hello, Encoder().text(secret_).number(rank_).number(peer).take()};
  }

  // The link to send on; none if the peer has gone.
  LinkPtr link_to(int peer) {
    if (peers_[peer].gone) return nullptr;
    if (peers_[peer].links.empty()) {
      const std::optional<Endpoint> endpoint = endpoint_of(peer);
      FileDescriptor socket = endpoint ? open_socket(*endpoint) : FileDescriptor();
      if (!socket.valid()) suspect(peer, endpoint ? errno : EDESTADDRREQ);
      const LinkPtr link = peers_[peer].links.emplace_back(std::make_shared<Link>(context_, std::move(socket)));
      link->peer = peer;
      link->held = true;
      link->frames.queue(hello_for(peer));
      if (link->frames.socket().valid()) dial(link);
    }
    return peers_[peer].links.front();
  }

  std::optional<Endpoint> endpoint_of(int peer) const {
    const Member& member = members_[peer];
    return is_local(peer) ? Endpoint::abstract(member.socket_name) : Endpoint::numeric(member.address, member.port);
  }

  void dial(const LinkPtr& link) {
    const int peer = link->peer;
    const FileDescriptor& socket = link->frames.socket();
    const Endpoint endpoint = endpoint_of(peer).value_or(Endpoint());
    if (connect(socket.get(), endpoint.data(), endpoint.size()) != 0 && errno != EINPROGRESS) {
      if (errno != EAGAIN) return suspect(peer, errno);
      return link->waiter.after_pause(then(&AsioSwitchboard::dial, link));  // The peer's backlog is full.
    }
    // Anyone may take over the name of a rank that has gone, and must not be handed our memory.
    if (is_local(peer) && peer_user(socket) != members_[peer].user_id) return suspect(peer, ECONNREFUSED);
    if (const int error = link->waiter.attach(socket)) return suspect(peer, error);
    link->waiter.when_readable(then(&AsioSwitchboard::serve_link, link));
    write(link);
  }

  void serve_listener(const std::shared_ptr<Listener>& listener) {
    const int error = accept_all(*listener);
    if (error == EAGAIN) return listener->waiter.when_readable(then(&AsioSwitchboard::serve_listener, listener));
    if (!std::exchange(warned_of_accept_, true)) {
      log_.write(LogLevel::warning, "cannot accept a control link, and will keep trying: " + error_text(error));
    }
    listener->waiter.after_pause(then(&AsioSwitchboard::serve_listener, listener));
  }

  // The errno that ended it.
  int accept_all(const Listener& listener) {
    while (true) {
      FileDescriptor socket = accept_from(listener.socket);
      if (!socket.valid()) return errno;
      const auto link = std::make_shared<Link>(context_, std::move(socket));
      if (const int error = link->waiter.attach(link->frames.socket())) return error;
      strangers_.push_back(link);
      serve_link(link);
      if (strangers_.size() > members_.size() + kSpareConnections) {
        const LinkPtr oldest = strangers_.front();
        read(oldest);
        strangers_.remove(oldest);
      }
    }
  }

  // Takes in every link whose hello has reached this host.
  void admit_waiting() {
    for (const auto& listener : listeners_) accept_all(*listener);
    for (const LinkPtr& link : std::list(strangers_)) read(link);
  }

  // Whether `frame` is the hello that `link` was waiting for.
  bool greet(const LinkPtr& link, const Frame& frame) {
    Decoder fields(frame.payload);
    const bool knows_secret = same_secret(fields.text(), secret_);
    const int from = fields.number(members_.size() - 1);
    const int to = fields.number();
    if (frame.kind != FrameKind::hello || !fields.ok() || !knows_secret || to != rank_ || from == rank_) return false;
    Peer& peer = peers_[from];
    if (peer.gone || (link->peer >= 0 && link->peer != from)) return false;
    link->greeted = peer.greeted = true;
    if (link->peer < 0) {
      link->peer = from;
      peer.links.push_back(link);
      strangers_.remove(link);
      send_on(link, hello_for(from));
      if (peer.links.size() == 1) say_goodbye(link);
    }
    return true;
  }

  // ---- Moving frames

  void send_on(const LinkPtr& link, Frame frame) {
    if (!link) return;
    link->frames.queue(std::move(frame));
    if (!link->held) write(link);
  }

  void say_goodbye(const LinkPtr& link) {
    if (!goodbye_) return;
    if (!last_notice_.empty()) send_on(link, {FrameKind::notice, last_notice_});
    send_on(link, {FrameKind::goodbye, *goodbye_});
  }

  void write(const LinkPtr& link) {
    const FrameSocket::Flush result = link->frames.flush();
    link->held = result != FrameSocket::Flush::done;
    if (result == FrameSocket::Flush::full) link->waiter.when_writable(then(&AsioSwitchboard::write, link));
    if (result == FrameSocket::Flush::crowded) link->waiter.after_pause(then(&AsioSwitchboard::write, link));
  }

  void serve_link(const LinkPtr& link) {
    if (read(link)) link->waiter.when_readable(then(&AsioSwitchboard::serve_link, link));
  }

  // Reads all that has come. Whether more may.
  bool read(const LinkPtr& link) {
    while (std::optional<Frame> frame = link->frames.receive(link->greeted ? kFrameLimit : kStrangerFrameLimit)) {
      if (!link->greeted) {
        if (!greet(link, *frame)) return drop(link, ECONNREFUSED);
      } else if (frame->kind == FrameKind::goodbye) {
        const absl::Status cause = Decoder(frame->payload).status();
        depart(link->peer, true,
               cause.ok() ? "left the world." : absl::StrCat("left the world after a failure: ", cause.message()));
        return false;
      } else {
        emit([this, peer = link->peer, shared = std::make_shared<Frame>(std::move(*frame))] {
          events_.on_frame(peer, std::move(*shared));
        });
      }
    }
    return !link->frames.ended() || drop(link, link->frames.error());
  }

  // ---- Losing peers

  bool drop(const LinkPtr& link, int error) {
    if (link->peer >= 0) suspect(link->peer, error);
    strangers_.remove(link);
    return false;
  }

  void check_for_silence() {
    // A link that is still being made has heard nothing since for ever.
    const auto old_enough = std::chrono::steady_clock::now() - kLongestSilence;
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      for (const LinkPtr& link : peers_[peer].links) {
        if (!is_local(peer) && link->made < old_enough && has_fallen_silent(link->frames.socket())) {
          suspect(peer, ETIMEDOUT);
        }
      }
    }
    silence_timer_.expires_after(kSilenceCheckPause);
    silence_timer_.async_wait([this](const asio::error_code&) {
      std::scoped_lock lock(mutex_);
      check_for_silence();
    });
  }

  // A link to `peer` has ended, or could not be made. The verdict waits for a turn of its own, as it reads links.
  void suspect(int peer, int error) {
    asio::post(context_, [this, peer, error] {
      std::scoped_lock lock(mutex_);
      if (!peers_[peer].gone) admit_waiting();
      for (const LinkPtr& link : std::vector(peers_[peer].links)) {
        if (link->frames.socket().valid() && !peers_[peer].gone) read(link);
      }
      if (!peers_[peer].gone) depart(peer, false, explain_loss(peer, error));
      progress_.notify_all();
    });
  }

  std::string explain_loss(int peer, int error) const {
    const Member& member = members_[peer];
    if (error != 0 && error != ECONNRESET && error != ECONNREFUSED && error != EPIPE) {
      return absl::StrCat("cannot be reached",
                          is_local(peer) ? "" : " at " + host_and_port(member.address, member.port), ": ",
                          error == ETIMEDOUT ? "its host answers no heartbeat. The link is cut, or the host is down"
                                             : error_text(error),
                          ".");
    }
    if (is_local(peer) || peers_[peer].greeted) {
      return absl::StrCat("died: its process (pid ", member.process_id, ") ended without leaving the world.");
    }
    return absl::StrCat("died or left before this rank first reached it at ",
                        host_and_port(member.address, member.port), ".");
  }

  void depart(int peer, bool said_goodbye, const std::string& how) {
    peers_[peer] = {.gone = true};
    const Departure departure = {absl::UnavailableError(describe_member(peer, members_[peer]) + " " + how),
                                 said_goodbye};
    emit([this, peer, departure] { events_.on_departure(peer, departure); });
  }

  const int rank_;
  const std::vector<Member> members_;
  const std::string secret_;
  const Log log_;
  Events events_;  // Set before the first is posted.
  asio::io_context context_;
  asio::steady_timer silence_timer_{context_};
  std::thread thread_;

  std::mutex mutex_;  // Guards all below, and every link.
  std::condition_variable progress_;
  std::vector<std::shared_ptr<Listener>> listeners_;
  std::list<LinkPtr> strangers_;  // Accepted and not yet greeted, oldest first.
  std::vector<Peer> peers_;
  std::vector<std::function<void()>> held_events_;
  std::optional<std::string> goodbye_;  // Its payload, once this rank is leaving.
  std::string last_notice_;
  bool started_ = false;
  bool warned_of_accept_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Switchboard>> Switchboard::create(MemberTable table, Log log) {
  try {
    return std::make_unique<AsioSwitchboard>(std::move(table), std::move(log));
  } catch (const std::system_error& error) {
    return resource_error("start the control thread", error.code().value());
  }
}

}  // namespace meshcomm::internal
