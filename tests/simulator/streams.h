// Streams, events and graphs, on top of the scheduler's lanes and clocks.
//
// A capture is a list of nodes. While a stream or an event belongs to one, its position is the set of nodes that the
// next would depend on. A replay queues the nodes again, with every check that they would get if launched one by one.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <set>
#include <thread>

#include "tests/simulator/machine.h"
#include "tests/simulator/scheduler.h"

namespace meshcomm::simulator {

struct Event;

struct Graph {
  struct Node {
    std::shared_ptr<const Operation> operation;
    size_t stream_lane;  // Of the stream that it was captured on.
    std::set<size_t> after;
    std::shared_ptr<Event> external_wait = {};
  };
  int device = 0;
  std::vector<Node> nodes;
  // Held until the graph and its instances are destroyed.
  std::vector<std::shared_ptr<void>> communicator_tokens;
  // Held until their launches have ended as well.
  std::shared_ptr<std::vector<std::shared_ptr<void>>> user_objects =
      std::make_shared<std::vector<std::shared_ptr<void>>>();
};

struct Capture {
  cudaGraph_t handle;
  std::weak_ptr<Graph> graph;
  size_t origin_lane;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalidated = false;
  bool has_ended = false;
};

struct Position {
  Clock clock;
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes;
};

struct Stream {
  int device;
  bool is_blocking;  // Whether it and the legacy stream wait for each other.
  size_t lane = new_lane(device);
  Position position = {};
  int unfinished_nccl_calls = 0;
};

struct Event {
  int device;
  std::optional<Position> position = {};
};

inline thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

// The entry to a call of the CUDA table.
template <class Body>
cudaError_t cuda_call(const char* function, Body body) {
  if (is_forked_child()) return cudaErrorInitializationError;
  const std::scoped_lock lock(machine().mutex);
  if (const int fault = machine().admit(function)) return static_cast<cudaError_t>(fault);
  if (!machine().options.driver) return cudaErrorInsufficientDriver;
  return machine().gpus.empty() ? cudaErrorNoDevice : body();
}

// A null or legacy handle means the legacy stream of `device`.
std::shared_ptr<Stream> find_stream(cudaStream_t handle, int device = current_device);

// Queues the operation, or captures it.
cudaError_t enqueue(Stream& stream, Operation operation);
// Makes what is next queued on `stream` wait for all that is on `other`.
cudaError_t order_after(Stream& stream, Stream& other);
cudaError_t synchronize(Stream& stream);
cudaError_t synchronize_device(int device);

// Calls that may wait or allocate are forbidden by some captures, which they then invalidate.
cudaError_t check_unsafe_call();

// The table's entries.
cudaError_t stream_create(cudaStream_t* handle, unsigned flags, int priority);
cudaError_t stream_destroy(cudaStream_t handle);
cudaError_t stream_get_id(cudaStream_t handle, unsigned long long* id);
cudaError_t stream_wait_event(cudaStream_t handle, cudaEvent_t event, unsigned flags);
cudaError_t event_create(cudaEvent_t* handle, unsigned flags);
cudaError_t event_destroy(cudaEvent_t handle);
cudaError_t event_record(cudaEvent_t handle, cudaStream_t stream);
cudaError_t event_query(cudaEvent_t handle);
cudaError_t stream_get_capture_info(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                    cudaGraph_t* graph);
cudaError_t stream_begin_capture(cudaStream_t handle, cudaStreamCaptureMode mode);
cudaError_t stream_end_capture(cudaStream_t handle, cudaGraph_t* graph);
cudaError_t graph_retain(cudaGraph_t handle, void* object, cudaHostFn_t release);
cudaError_t graph_instantiate(cudaGraphExec_t* instance, cudaGraph_t handle, unsigned long long flags);
cudaError_t graph_launch(cudaGraphExec_t handle, cudaStream_t stream);
cudaError_t graph_exec_destroy(cudaGraphExec_t handle);
cudaError_t graph_destroy(cudaGraph_t handle);

}  // namespace meshcomm::simulator
