#include "tests/simulator/streams.h"

#include <algorithm>

#define RETURN_IF_CUDA_ERROR(...) \
  if (const cudaError_t error = (__VA_ARGS__)) return error

namespace meshcomm::simulator {
namespace {

struct Instance {
  std::shared_ptr<const Graph> graph;
  std::map<size_t, size_t> lanes = {};  // Its own, for each of the captured streams'.
  Clock last_launch = {};
};

struct Objects {
  Registry<cudaStream_t, Stream> stream_handles{"a stream", machine().census.streams};
  Registry<cudaEvent_t, Event> events{"an event", machine().census.events};
  Registry<cudaGraph_t, Graph> graphs{"a graph", machine().census.graphs};
  Registry<cudaGraphExec_t, Instance> instances{"a graph instance", machine().census.graphs};
  std::vector<std::shared_ptr<Stream>> streams;  // The default ones too.
  std::map<int, std::shared_ptr<Stream>> legacy_streams;
  std::set<std::shared_ptr<Capture>> captures;
};

Objects& objects() {
  static auto& instance = *new Objects;
  return instance;
}

std::shared_ptr<Stream> new_stream(int device, bool is_blocking) {
  return objects().streams.emplace_back(std::make_shared<Stream>(Stream{device, is_blocking}));
}

bool is_legacy(const Stream& stream) { return find_stream(nullptr, stream.device).get() == &stream; }

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.is_invalidated = true;
  return error;
}

// The capture that a use of `stream` would implicitly depend on, if there is one.
Capture* implicit_capture(const Stream& stream) {
  if (objects().captures.empty() || !is_legacy(stream)) return nullptr;
  for (const auto& other : objects().streams) {
    if (other->device == stream.device && other->is_blocking && other->position.capture) {
      return other->position.capture.get();
    }
  }
  return nullptr;
}

void check_no_unfinished_nccl_call(const Stream& stream, const std::string& user) {
  if (stream.unfinished_nccl_calls > 0) violation(user, " on a stream whose NCCL call is still in progress");
}

// Comes before anything is put on a stream.
cudaError_t begin_use(Stream& stream, const std::string& user) {
  check_no_unfinished_nccl_call(stream, user);
  if (Capture* const capture = implicit_capture(stream)) return invalidate(*capture, cudaErrorStreamCaptureImplicit);
  if (const auto& capture = stream.position.capture) {
    return capture->is_invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  }
  if (is_legacy(stream)) {
    for (const auto& other : objects().streams) {
      if (other->device == stream.device && other->is_blocking) stream.position.clock.join(other->position.clock);
    }
  } else if (stream.is_blocking) {
    stream.position.clock.join(find_stream(nullptr, stream.device)->position.clock);
  }
  return cudaSuccess;
}

void capture_node(Stream& stream, Operation operation, std::shared_ptr<Event> external_wait = {}) {
  std::vector<Graph::Node>& nodes = stream.position.capture->graph.lock()->nodes;
  nodes.push_back({std::make_shared<Operation>(std::move(operation)), stream.lane, stream.position.nodes,
                   std::move(external_wait)});
  stream.position.nodes = {nodes.size() - 1};
}

cudaError_t wait_for_position(Stream& stream, const Position& position) {
  std::shared_ptr<Capture>& capture = stream.position.capture;
  if (!position.capture) {
    if (capture) return invalidate(*capture, cudaErrorStreamCaptureIsolation);
    stream.position.clock.join(position.clock);
    return cudaSuccess;
  }
  if (position.capture->has_ended)
    return capture ? invalidate(*capture, cudaErrorCapturedEvent) : cudaErrorCapturedEvent;
  if (is_legacy(stream)) return invalidate(*position.capture, cudaErrorStreamCaptureImplicit);
  if (capture && capture != position.capture) return invalidate(*capture, cudaErrorStreamCaptureMerge);
  capture = position.capture;
  stream.position.nodes.insert(position.nodes.begin(), position.nodes.end());
  return cudaSuccess;
}

bool reaches_every_node(const Graph& graph, std::set<size_t> reached) {
  for (size_t node = graph.nodes.size(); node-- > 0;) {
    if (!reached.contains(node)) return false;
    reached.insert(graph.nodes[node].after.begin(), graph.nodes[node].after.end());
  }
  return true;
}

template <class Handle, class Object>
cudaError_t destroy_graph_object(const char* function, Registry<Handle, Object> Objects::*registry, Handle handle) {
  return cuda_call(function, [&] {
    (objects().*registry).remove(handle);
    machine().doorbell.ring();  // An abort may be waiting for this.
    return cudaSuccess;
  });
}

}  // namespace

std::shared_ptr<Stream> find_stream(cudaStream_t handle, int device) {
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return objects().stream_handles.at(handle);
  }
  thread_local std::map<int, std::weak_ptr<Stream>> own_streams;
  if (handle == cudaStreamPerThread) {
    if (!own_streams.contains(device)) own_streams[device] = new_stream(device, true);
    return own_streams[device].lock();
  }
  std::shared_ptr<Stream>& legacy = objects().legacy_streams[device];
  if (!legacy) legacy = new_stream(device, true);
  return legacy;
}

cudaError_t enqueue(Stream& stream, Operation operation) {
  RETURN_IF_CUDA_ERROR(begin_use(stream, operation.name));
  if (stream.position.capture) {
    capture_node(stream, std::move(operation));
  } else {
    submit(stream.lane, stream.position.clock, std::make_shared<Operation>(std::move(operation)));
  }
  return cudaSuccess;
}

cudaError_t order_after(Stream& stream, Stream& other) {
  RETURN_IF_CUDA_ERROR(begin_use(other, "an NCCL launch"));
  return wait_for_position(stream, other.position);
}

cudaError_t synchronize(Stream& stream) {
  ++machine().counters.host_waits;
  if (stream.position.capture) return invalidate(*stream.position.capture, cudaErrorStreamCaptureUnsupported);
  RETURN_IF_CUDA_ERROR(begin_use(stream, "a synchronisation"));
  RETURN_IF_CUDA_ERROR(check_unsafe_call());
  const Clock clock = stream.position.clock;
  wait_for(clock);
  observe(clock);
  return cudaSuccess;
}

cudaError_t synchronize_device(int device) {
  ++machine().counters.host_waits;
  for (const auto& capture : objects().captures) {
    if (capture->graph.lock()->device == device) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  const Clock clock = everything_queued_on(device);
  wait_for(clock);
  observe(clock);
  return cudaSuccess;
}

cudaError_t check_unsafe_call() {
  cudaError_t error = cudaSuccess;
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return error;
  for (const auto& capture : objects().captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != cudaStreamCaptureModeRelaxed
                             : capture->mode == cudaStreamCaptureModeGlobal && thread_capture_mode == capture->mode;
    if (forbids) error = invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return error;
}

cudaError_t stream_create(cudaStream_t* handle, unsigned flags, int) {
  return cuda_call("cudaStreamCreateWithPriority", [&] {
    if (flags > cudaStreamNonBlocking) return cudaErrorInvalidValue;
    *handle = objects().stream_handles.add(new_stream(current_device, flags != cudaStreamNonBlocking));
    return cudaSuccess;
  });
}

cudaError_t stream_destroy(cudaStream_t handle) {
  return cuda_call("cudaStreamDestroy", [&] {
    const std::shared_ptr<Stream> stream = objects().stream_handles.at(handle);
    check_no_unfinished_nccl_call(*stream, "cudaStreamDestroy");
    if (!stream->is_blocking) std::erase(objects().streams, stream);  // The legacy stream still waits for the others.
    objects().stream_handles.remove(handle);
    return cudaSuccess;
  });
}

cudaError_t stream_get_id(cudaStream_t handle, unsigned long long* id) {
  return cuda_call("cudaStreamGetId", [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    if (stream->position.capture) return invalidate(*stream->position.capture, cudaErrorStreamCaptureUnsupported);
    *id = stream->lane + 1;
    return cudaSuccess;
  });
}

cudaError_t stream_wait_event(cudaStream_t handle, cudaEvent_t event_handle, unsigned flags) {
  return cuda_call("cudaStreamWaitEvent", [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    const std::shared_ptr<Event> event = objects().events.at(event_handle);
    RETURN_IF_CUDA_ERROR(begin_use(*stream, "cudaStreamWaitEvent"));
    if (flags == cudaEventWaitDefault)
      return event->position ? wait_for_position(*stream, *event->position) : cudaSuccess;
    if (flags != cudaEventWaitExternal) return cudaErrorInvalidValue;
    if (!stream->position.capture) return cudaErrorIllegalState;
    capture_node(*stream, {"cudaStreamWaitEvent"}, event);
    return cudaSuccess;
  });
}

cudaError_t event_create(cudaEvent_t* handle, unsigned) {
  return cuda_call("cudaEventCreate", [&] {
    *handle = objects().events.add(std::make_shared<Event>(Event{current_device}));
    return cudaSuccess;
  });
}

cudaError_t event_destroy(cudaEvent_t handle) {
  return cuda_call("cudaEventDestroy", [&] {
    objects().events.remove(handle);
    return cudaSuccess;
  });
}

cudaError_t event_record(cudaEvent_t handle, cudaStream_t stream_handle) {
  return cuda_call("cudaEventRecord", [&] {
    const std::shared_ptr<Stream> stream = find_stream(stream_handle);
    const std::shared_ptr<Event> event = objects().events.at(handle);
    if (event->device != stream->device) return cudaErrorInvalidResourceHandle;
    RETURN_IF_CUDA_ERROR(begin_use(*stream, "cudaEventRecord"));
    event->position = stream->position;
    return cudaSuccess;
  });
}

cudaError_t event_query(cudaEvent_t handle) {
  return cuda_call("cudaEventQuery", [&] {
    const std::optional<Position>& position = objects().events.at(handle)->position;
    if (position && position->capture) return invalidate(*position->capture, cudaErrorCapturedEvent);
    RETURN_IF_CUDA_ERROR(check_unsafe_call());
    if (!position) return cudaSuccess;
    if (!is_done(position->clock)) return cudaErrorNotReady;
    observe(position->clock);
    return cudaSuccess;
  });
}

cudaError_t stream_get_capture_info(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                    cudaGraph_t* graph) {
  return cuda_call("cudaStreamGetCaptureInfo", [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    if (implicit_capture(*stream) != nullptr) return cudaErrorStreamCaptureImplicit;
    const Capture* const capture = stream->position.capture.get();
    *status = capture == nullptr        ? cudaStreamCaptureStatusNone
              : capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                        : cudaStreamCaptureStatusActive;
    if (*status != cudaStreamCaptureStatusActive) return cudaSuccess;
    if (id != nullptr) *id = reinterpret_cast<uintptr_t>(capture->handle);
    if (graph != nullptr) *graph = capture->handle;
    return cudaSuccess;
  });
}

cudaError_t stream_begin_capture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return cuda_call("cudaStreamBeginCapture", [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    check_no_unfinished_nccl_call(*stream, "cudaStreamBeginCapture");
    if (is_legacy(*stream)) return cudaErrorStreamCaptureUnsupported;
    if (stream->position.capture) return cudaErrorIllegalState;
    const auto graph = std::make_shared<Graph>(Graph{stream->device});
    stream->position.capture =
        std::make_shared<Capture>(Capture{objects().graphs.add(graph), graph, stream->lane, mode});
    objects().captures.insert(stream->position.capture);
    return cudaSuccess;
  });
}

cudaError_t stream_end_capture(cudaStream_t handle, cudaGraph_t* graph) {
  return cuda_call("cudaStreamEndCapture", [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    const std::shared_ptr<Capture> capture = stream->position.capture;
    *graph = nullptr;
    if (!capture) return cudaErrorIllegalState;
    if (capture->origin_lane != stream->lane) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
    if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id()) {
      return invalidate(*capture, cudaErrorStreamCaptureWrongThread);
    }
    const bool is_joined = reaches_every_node(*capture->graph.lock(), stream->position.nodes);
    for (const auto& member : objects().streams) {
      if (member->position.capture != capture) continue;
      check_no_unfinished_nccl_call(*member, "cudaStreamEndCapture");
      member->position = {member->position.clock};
    }
    capture->has_ended = true;
    objects().captures.erase(capture);
    if (capture->is_invalidated || !is_joined) {
      objects().graphs.remove(capture->handle);
      return capture->is_invalidated ? cudaErrorStreamCaptureInvalidated : cudaErrorStreamCaptureUnjoined;
    }
    *graph = capture->handle;
    return cudaSuccess;
  });
}

cudaError_t graph_retain(cudaGraph_t handle, void* object, cudaHostFn_t release) {
  return cuda_call("cudaGraphRetainUserObject", [&] {
    objects().graphs.at(handle)->user_objects->emplace_back(
        object, [release](void* retained) { call_back([=] { release(retained); }); });
    return cudaSuccess;
  });
}

cudaError_t graph_instantiate(cudaGraphExec_t* instance, cudaGraph_t handle, unsigned long long) {
  return cuda_call("cudaGraphInstantiate", [&] {
    *instance = objects().instances.add(std::make_shared<Instance>(Instance{objects().graphs.at(handle)}));
    return cudaSuccess;
  });
}

cudaError_t graph_launch(cudaGraphExec_t handle, cudaStream_t stream_handle) {
  return cuda_call("cudaGraphLaunch", [&] {
    const std::shared_ptr<Stream> stream = find_stream(stream_handle);
    const std::shared_ptr<Instance> instance = objects().instances.at(handle);
    if (stream->position.capture) return invalidate(*stream->position.capture, cudaErrorStreamCaptureUnsupported);
    RETURN_IF_CUDA_ERROR(begin_use(*stream, "cudaGraphLaunch"));
    const Graph& graph = *instance->graph;
    Clock& end = stream->position.clock;
    end.join(instance->last_launch);
    std::vector<Clock> clocks(graph.nodes.size(), end);
    for (size_t index = 0; index < graph.nodes.size(); ++index) {
      const Graph::Node& node = graph.nodes[index];
      for (const size_t earlier : node.after) clocks[index].join(clocks[earlier]);
      if (node.external_wait && node.external_wait->position) clocks[index].join(node.external_wait->position->clock);
      if (!instance->lanes.contains(node.stream_lane)) instance->lanes[node.stream_lane] = new_lane(graph.device);
      submit(instance->lanes[node.stream_lane], clocks[index], node.operation, true);
      end.join(clocks[index]);
    }
    submit(stream->lane, end, std::make_shared<Operation>(Operation{"cudaGraphLaunch"}), true, graph.user_objects);
    instance->last_launch = end;
    return cudaSuccess;
  });
}

cudaError_t graph_exec_destroy(cudaGraphExec_t handle) {
  return destroy_graph_object("cudaGraphExecDestroy", &Objects::instances, handle);
}

cudaError_t graph_destroy(cudaGraph_t handle) {
  return destroy_graph_object("cudaGraphDestroy", &Objects::graphs, handle);
}

}  // namespace meshcomm::simulator
