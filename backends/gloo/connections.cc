#include "meshcomm/backends/gloo/connections.h"

#include <gloo/common/error.h>
#include <gloo/transport/tcp/device.h>

#include <condition_variable>
#include <csignal>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "absl/functional/function_ref.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::gloo {
namespace {

namespace transport = ::gloo::transport;
using Buffer = std::unique_ptr<transport::UnboundBuffer>;

// Every connection has a context of its own. Messages use one slot of it, and nothing is sent to the other.
constexpr int kSelf = 0, kOther = 1;
constexpr uint64_t kSlot = 0, kTripwireSlot = 1;
// Deadlines are the caller's: one that passes inside Gloo closes the connection and names nobody.
constexpr std::chrono::hours kForever(24 * 365 * 10);

// Gloo writes to its sockets without MSG_NOSIGNAL. A thread that starts while this lives keeps the signal blocked.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  NoSigpipe(const NoSigpipe&) = delete;
  ~NoSigpipe() {
    if (sigismember(&before_, SIGPIPE) == 1) return;
    const timespec at_once = {};
    sigtimedwait(&pipe_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t pipe_, before_;
};

absl::Status call_gloo(absl::FunctionRef<void()> call) {
  const NoSigpipe no_sigpipe;
  try {
    errno = 0;
    call();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    // Gloo may report this as an address that it cannot find.
    if (errno == EMFILE || errno == ENFILE) return resource_error("open a socket");
    return absl::UnavailableError(error.what());
  }
}

class TcpInterface final : public Interface {
 public:
  explicit TcpInterface(std::string address) : address_(std::move(address)) {}

  std::unique_ptr<Connections> make_connections(Connections::Events events) override;

  std::shared_ptr<transport::Context> make_context() {
    const std::scoped_lock lock(mutex_);
    if (!device_) device_ = transport::tcp::CreateDevice(address_.c_str());
    return device_->createContext(kSelf, 2);
  }

 private:
  const std::string address_;
  std::mutex mutex_;
  std::shared_ptr<transport::Device> device_;  // Guarded by mutex_.
};

// Gloo tells of progress only by ending a call that blocks. So each connection is made on a thread of its own, and one
// thread waits for the recvs, in the order in which they were posted.
class TcpConnections final : public Connections {
 public:
  TcpConnections(TcpInterface& interface, Events events) : interface_(interface), events_(std::move(events)) {}

  ~TcpConnections() override {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      if (!recvs_.empty()) recvs_.front().buffer->abortWaitRecv();
    }
    posted_.notify_one();
    if (receiver_.joinable()) receiver_.join();
    recvs_.clear();
    sends_.clear();
    // Closing a socket waits for Gloo's thread to come round, up to 10 ms, so all wait for it together.
    std::vector<std::future<void>> closing;
    closing.reserve(connections_.size());
    for (auto& entry : connections_) closing.push_back(std::async(&Connection::close, &entry.second));
  }

  absl::StatusOr<std::string> listen(int peer) override {
    std::vector<char> address;
    MESHCOMM_RETURN_IF_ERROR(call_gloo([&] {
      if (!receiver_.joinable()) receiver_ = std::thread([this] { await_recvs(); });
      Connection& connection = connections_[peer];
      connection.context = interface_.make_context();
      connection.context->setTimeout(::gloo::kNoTimeout);
      address = connection.context->createPair(kOther)->address().bytes();
    }));
    return std::string(address.begin(), address.end());
  }

  absl::Status connect(int peer, std::string address) override {
    return call_gloo([&] {
      Connection& connection = connections_.at(peer);
      transport::Pair* const pair = connection.context->getPair(kOther).get();
      connection.connecting = std::async(std::launch::async, [this, peer, pair, address = std::move(address)] {
        const absl::Status status = call_gloo([&] { pair->connect({address.begin(), address.end()}); });
        status.ok() ? events_.on_connected(peer) : events_.on_broken(peer, status);
      });
    });
  }

  absl::Status send(int peer, Parts parts) override {
    return call_gloo([&] {
      for (const absl::Span<std::byte> part : parts) sends_.emplace_back(wrap(peer, part))->send(kOther, kSlot);
    });
  }

  absl::Status recv(int peer, Parts parts) override {
    return call_gloo([&] {
      for (const absl::Span<std::byte>& part : parts) {
        Buffer buffer = wrap(peer, part);
        buffer->recv(kOther, kSlot);
        const std::scoped_lock lock(mutex_);
        recvs_.push_back({peer, std::move(buffer), &part == &parts.back()});
        posted_.notify_one();
      }
    });
  }

  // Gloo tells of a break only the recvs that have not begun, so this posts one that never will.
  absl::Status check(int peer) override {
    return call_gloo([&] {
      Buffer& tripwire = connections_.at(peer).tripwire;
      if (!tripwire) {
        Buffer buffer = wrap(peer, {});
        buffer->recv(kOther, kTripwireSlot);
        tripwire = std::move(buffer);
      }
      tripwire->abortWaitRecv();  // The wait then ends at once, and throws if there was a break.
      tripwire->waitRecv(kForever);
    });
  }

  void forget_sends() override { sends_.clear(); }

 private:
  struct Connection {
    std::shared_ptr<transport::Context> context;
    std::future<void> connecting;
    Buffer tripwire;  // It shares the context.

    void close() {
      // Pair::close() resets the connection, which Gloo cannot survive in a peer that is just accepting it. So it is
      // kept for a connect() that does not end by itself.
      if (connecting.valid() && connecting.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
        call_gloo([&] { context->getPair(kOther)->close(); }).IgnoreError();
        connecting.wait();
      }
      tripwire.reset();
      context.reset();
    }
  };

  struct PostedRecv {
    int peer;
    Buffer buffer;
    bool ends_message;
  };

  Buffer wrap(int peer, absl::Span<std::byte> part) {
    return connections_.at(peer).context->createUnboundBuffer(part.data(), part.size());
  }

  void await_recvs() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return stopping_ || !recvs_.empty(); });
      if (stopping_) return;
      transport::UnboundBuffer& buffer = *recvs_.front().buffer;
      lock.unlock();
      const absl::Status status = call_gloo([&] { buffer.waitRecv(kForever); });
      lock.lock();
      if (stopping_) return;
      const int peer = recvs_.front().peer;
      const bool ends_message = recvs_.front().ends_message;
      recvs_.pop_front();
      lock.unlock();
      if (!status.ok()) return events_.on_broken(peer, status);
      if (ends_message) events_.on_received(peer);
      lock.lock();
    }
  }

  TcpInterface& interface_;
  const Events events_;
  std::map<int, Connection> connections_;
  std::vector<Buffer> sends_;
  std::thread receiver_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable posted_;
  std::deque<PostedRecv> recvs_;
  bool stopping_ = false;
};

std::unique_ptr<Connections> TcpInterface::make_connections(Connections::Events events) {
  return std::make_unique<TcpConnections>(*this, std::move(events));
}

}  // namespace

bool is_available() { return true; }

std::unique_ptr<Interface> make_interface(const std::string& address) {
  return std::make_unique<TcpInterface>(address);
}

}  // namespace meshcomm::internal::gloo
