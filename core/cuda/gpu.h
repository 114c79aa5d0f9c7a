// One GPU as this process uses it: its memory pool, its events, and what is kept alive for its streams.
//
// There is one for each device and it is never destroyed, because tensors are made with no world and may outlive all
// worlds. Any thread may call any method, with the device current (DeviceScope) unless the method says otherwise.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "meshcomm/core/cuda/cuda_api.h"
#include "meshcomm/core/cuda/device_ops.h"

namespace meshcomm::internal::cuda {

class Gpu;

// A stream, and what it is doing at the time of one call.
struct StreamState {
  Stream stream = nullptr;
  cudaGraph_t graph = nullptr;  // Null unless it is being captured.
  unsigned long long id = 0;    // Of the capture, or else of the stream. Unlike a handle, it is never used again.
};

// A point in a stream's work.
class Event {
 public:
  Event(Gpu& gpu, cudaEvent_t handle) : gpu_(gpu), handle_(handle) {}
  Event(const Event&) = delete;
  ~Event();

  // Whether the stream has passed it. Not for an event that was recorded under capture.
  absl::StatusOr<bool> query();
  bool was_seen_done() const { return done_.load(std::memory_order_acquire); }
  absl::Status make_wait(Stream stream) const;

 private:
  Gpu& gpu_;
  cudaEvent_t handle_;
  std::atomic<bool> done_ = false;
};

class Gpu {
 public:
  static absl::StatusOr<Gpu*> get(Device device);  // With any current device.

  Device device() const { return device_; }
  const CudaApi& api() const { return api_; }
  absl::Status check(cudaError_t error, const char* action) const {
    return error == cudaSuccess ? absl::OkStatus() : failure(error, action);
  }

  absl::StatusOr<StreamState> inspect(Stream stream) const;
  absl::StatusOr<std::shared_ptr<Event>> record(Stream stream);

  // A freed block goes only to the stream that it was allocated for, whose order makes that safe at once. Memory for no
  // stream has a list of its own. Under capture, the graph keeps the block.
  absl::StatusOr<std::shared_ptr<void>> allocate(int64_t bytes, const std::optional<StreamState>& stream);
  // Gives the unused blocks back to the driver. If there are any, that waits for the whole device.
  void trim();
  // A stage is kept for the next borrower, since freeing pinned memory waits for the whole device.
  absl::StatusOr<std::shared_ptr<void>> borrow_pinned_stage();

  // Keeps `owners` until the stream has passed `event`; under capture, until the graph is gone.
  absl::Status keep(Owners owners, const StreamState& stream, std::shared_ptr<Event> event);
  // Whether `owner` is a block that needs no keeping on this stream.
  static bool is_ordered_by(const std::shared_ptr<void>& owner, const StreamState& stream);
  // Drops what no longer needs keeping. That runs users' deleters, which may wait for the device, so the caller must
  // hold no lock and must not be the watchdog. Unless `ask`, most calls go by the events already seen done.
  void release_finished(bool ask);

 private:
  friend class Event;
  friend class DeviceScope;
  struct Block;
  struct GraphOwners;
  struct Kept {
    std::shared_ptr<Event> event;
    Owners owners;
  };
  enum class Home { no_stream, stream, graph };
  using Shelf = std::pair<Home, unsigned long long>;  // With the stream's id.

  Gpu(const CudaApi& api, Device device) : api_(api), device_(device) {}
  absl::Status failure(cudaError_t error, const char* action) const;
  absl::StatusOr<void*> allocate_from_driver(int64_t bytes);
  std::shared_ptr<void> take_free_block(int64_t bytes, Shelf shelf);
  absl::Status keep_for_graph(Owners owners, cudaGraph_t graph);

  const CudaApi& api_;
  const Device device_;

  std::mutex pool_mutex_;
  std::multimap<std::pair<Shelf, int64_t>, void*> free_blocks_;  // By size. Guarded by pool_mutex_.
  std::vector<void*> free_stages_;                               // Guarded by pool_mutex_.
  std::vector<cudaEvent_t> free_events_;                         // Guarded by pool_mutex_.

  std::mutex kept_mutex_;                                // Taken before pool_mutex_.
  std::map<unsigned long long, std::deque<Kept>> kept_;  // By stream id. Guarded by kept_mutex_.
  Owners left_by_graphs_;                                // Guarded by kept_mutex_.
  unsigned calls_since_asking_ = 0;                      // Guarded by kept_mutex_.
};

// Makes a GPU the calling thread's current device, and afterwards puts back the one that was.
class DeviceScope {
 public:
  explicit DeviceScope(Gpu& gpu);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

  const absl::Status& status() const { return status_; }

 private:
  Gpu& gpu_;
  int previous_ = -1;  // When there is one to put back.
  absl::Status status_;
};

// Lets this thread query events and allocate while a graph is being captured, by it or by another, which would
// otherwise break that capture.
class BesideCapture {
 public:
  explicit BesideCapture(const CudaApi& api) : api_(api) { api_.thread_exchange_stream_capture_mode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  ~BesideCapture() { api_.thread_exchange_stream_capture_mode(&mode_); }

 private:
  const CudaApi& api_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace meshcomm::internal::cuda
