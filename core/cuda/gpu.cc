#include "meshcomm/core/cuda/gpu.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::cuda {
namespace {

// Sizes that are nearly equal share a class, so that their blocks can stand in for each other.
int64_t size_class(int64_t bytes) {
  const auto eighth = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  return round_up(std::max<int64_t>(bytes, 1), std::clamp<int64_t>(eighth, 512, 2 << 20));
}

std::string cuda_version_text(int version) { return absl::StrCat(version / 1000, ".", version % 1000 / 10); }

}  // namespace

absl::StatusOr<int> count_gpus() {
  MESHCOMM_ASSIGN_OR_RETURN(const CudaApi* const api, load_cuda_api());
  int count = 0;
  const cudaError_t error = api->get_device_count(&count);
  if (error == cudaSuccess && count > 0) return count;
  if (error == cudaSuccess || error == cudaErrorNoDevice) {
    return absl::NotFoundError("the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
  int driver = 0;
  api->driver_get_version(&driver);
  if (error == cudaErrorStubLibrary || (error == cudaErrorInsufficientDriver && driver == 0)) {
    return absl::NotFoundError("there is no NVIDIA driver. Install one, or start the container with its GPUs.");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver is for CUDA ", cuda_version_text(driver), ", and meshcomm was built with CUDA ",
                     cuda_version_text(CUDART_VERSION), ". Update the driver, or build with an older toolkit."));
  }
  const char* const advice = error == cudaErrorInitializationError
                                 ? "A process that is forked after CUDA was used cannot use it."
                                 : "Check nvidia-smi.";
  return absl::FailedPreconditionError(
      absl::StrCat("CUDA did not start: ", api->get_error_string(error), ". ", advice));
}

absl::StatusOr<Gpu*> Gpu::get(Device device) {
  static auto* const mutex = new std::mutex;
  static auto* const gpus = new std::map<int, Gpu*>;
  const std::scoped_lock lock(*mutex);
  if (const auto found = gpus->find(device.index()); found != gpus->end()) return found->second;

  const absl::StatusOr<int> count = count_gpus();
  if (!count.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot use ", to_string(device), ": ", count.status().message()));
  }
  if (device.index() < 0 || device.index() >= *count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no ", to_string(device), ": this process sees GPUs 0 to ", *count - 1, "."));
  }
  std::unique_ptr<Gpu> gpu(new Gpu(**load_cuda_api(), device));
  const DeviceScope scope(*gpu);
  MESHCOMM_RETURN_IF_ERROR(scope.status());
  const BesideCapture beside_capture(gpu->api_);
  MESHCOMM_RETURN_IF_ERROR(gpu->check(gpu->api_.load_kernels(), "load meshcomm's kernels"));
  return (*gpus)[device.index()] = gpu.release();
}

absl::Status Gpu::failure(cudaError_t error, const char* action) const {
  const bool is_misuse = error >= cudaErrorStreamCaptureUnsupported && error <= cudaErrorStreamCaptureWrongThread;
  const absl::StatusCode code = error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                : is_misuse                        ? absl::StatusCode::kFailedPrecondition
                                                                   : absl::StatusCode::kInternal;
  const char* const advice =
      error == cudaErrorNoKernelImageForDevice ? " Build meshcomm with this GPU in CMAKE_CUDA_ARCHITECTURES." : "";
  return {code, absl::StrCat("could not ", action, " on ", to_string(device_), ": ", api_.get_error_string(error),
                             " (CUDA error ", error, ").", advice)};
}

DeviceScope::DeviceScope(Gpu& gpu) : gpu_(gpu) {
  int current = 0;
  status_ = gpu.check(gpu.api_.get_device(&current), "read the current device");
  if (!status_.ok() || current == gpu.device_.index()) return;
  status_ = gpu.check(gpu.api_.set_device(gpu.device_.index()), "start work");
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) gpu_.api_.set_device(previous_);
}

// ---- streams and events ----

absl::StatusOr<StreamState> Gpu::inspect(Stream stream) const {
  StreamState state{stream};
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaError_t error = api_.stream_get_capture_info(stream, &capture, &state.id, &state.graph);
  if (error == cudaSuccess && capture == cudaStreamCaptureStatusInvalidated) error = cudaErrorStreamCaptureInvalidated;
  if (error == cudaSuccess && capture == cudaStreamCaptureStatusNone) {
    state.graph = nullptr;
    error = api_.stream_get_id(stream, &state.id);
  }
  MESHCOMM_RETURN_IF_ERROR(check(error, "use the call's stream"));
  return state;
}

absl::StatusOr<std::shared_ptr<Event>> Gpu::record(Stream stream) {
  cudaEvent_t handle = nullptr;
  if (const std::scoped_lock lock(pool_mutex_); !free_events_.empty()) {
    handle = free_events_.back();
    free_events_.pop_back();
  }
  if (handle == nullptr) {
    MESHCOMM_RETURN_IF_ERROR(check(api_.event_create(&handle, cudaEventDisableTiming), "create an event"));
  }
  auto event = std::make_shared<Event>(*this, handle);
  MESHCOMM_RETURN_IF_ERROR(check(api_.event_record(handle, stream), "record an event"));
  return event;
}

Event::~Event() {
  const std::scoped_lock lock(gpu_.pool_mutex_);
  gpu_.free_events_.push_back(handle_);
}

absl::StatusOr<bool> Event::query() {
  if (was_seen_done()) return true;
  const BesideCapture beside_capture(gpu_.api_);
  const cudaError_t error = gpu_.api_.event_query(handle_);
  if (error == cudaErrorNotReady) return false;
  MESHCOMM_RETURN_IF_ERROR(gpu_.check(error, "finish the queued work"));
  done_.store(true, std::memory_order_release);
  return true;
}

absl::Status Event::make_wait(Stream stream) const {
  return gpu_.check(gpu_.api_.stream_wait_event(stream, handle_, 0), "order one stream after another");
}

// ---- the pool ----

// The deleter of a block. It makes no CUDA call, so a tensor may be dropped anywhere and at any time.
struct Gpu::Block {
  Gpu* gpu;
  Shelf shelf;
  int64_t bytes;

  void operator()(void* memory) const {
    const std::scoped_lock lock(gpu->pool_mutex_);
    gpu->free_blocks_.emplace(std::pair(shelf, bytes), memory);
  }
};

std::shared_ptr<void> Gpu::take_free_block(int64_t bytes, Shelf shelf) {
  const std::scoped_lock lock(pool_mutex_);
  const auto best = free_blocks_.lower_bound({shelf, bytes});
  if (best == free_blocks_.end() || best->first.first != shelf || best->first.second / 2 >= bytes) return nullptr;
  const auto block = free_blocks_.extract(best);
  return {block.mapped(), Block{this, shelf, block.key().second}};
}

absl::StatusOr<void*> Gpu::allocate_from_driver(int64_t bytes) {
  const BesideCapture beside_capture(api_);
  void* memory = nullptr;
  MESHCOMM_RETURN_IF_ERROR(check(api_.malloc(&memory, bytes), absl::StrCat("allocate ", bytes, " bytes").c_str()));
  return memory;
}

absl::StatusOr<std::shared_ptr<void>> Gpu::allocate(int64_t bytes, const std::optional<StreamState>& stream) {
  const bool is_captured = stream && stream->graph != nullptr;
  Shelf shelf{is_captured ? Home::graph : Home::no_stream, 0};
  if (stream && !is_captured) shelf = {Home::stream, stream->id};
  bytes = size_class(bytes);

  std::shared_ptr<void> block = take_free_block(bytes, shelf);
  if (!block) {
    release_finished(true);
    block = take_free_block(bytes, shelf);
  }
  if (!block) {
    absl::StatusOr<void*> memory = allocate_from_driver(bytes);
    if (absl::IsResourceExhausted(memory.status()) && !is_captured) {
      trim();
      memory = allocate_from_driver(bytes);
    }
    MESHCOMM_RETURN_IF_ERROR(memory.status());
    block.reset(*memory, Block{this, shelf, bytes});
  }
  if (is_captured) MESHCOMM_RETURN_IF_ERROR(keep_for_graph({block}, stream->graph));
  return block;
}

absl::StatusOr<std::shared_ptr<void>> Gpu::borrow_pinned_stage() {
  void* stage = nullptr;
  if (const std::scoped_lock lock(pool_mutex_); !free_stages_.empty()) {
    stage = free_stages_.back();
    free_stages_.pop_back();
  }
  if (stage == nullptr) {
    const BesideCapture beside_capture(api_);
    MESHCOMM_RETURN_IF_ERROR(
        check(api_.host_alloc(&stage, kPinnedStageBytes, cudaHostAllocDefault), "allocate pinned memory"));
  }
  return std::shared_ptr<void>(stage, [this](void* returned) {
    const std::scoped_lock lock(pool_mutex_);
    free_stages_.push_back(returned);
  });
}

void Gpu::trim() {
  std::unique_lock lock(pool_mutex_);
  const auto blocks = std::exchange(free_blocks_, {});
  lock.unlock();
  if (blocks.empty()) return;
  const BesideCapture beside_capture(api_);
  api_.device_synchronize();
  for (const auto& [key, memory] : blocks) api_.free(memory);
}

// ---- keeping ----

struct Gpu::GraphOwners {
  Gpu* gpu;
  Owners owners;

  // CUDA's thread must not run a deleter, which may call CUDA.
  static void release(void* object) {
    const std::unique_ptr<GraphOwners> self(static_cast<GraphOwners*>(object));
    const std::scoped_lock lock(self->gpu->kept_mutex_);
    for (std::shared_ptr<void>& owner : self->owners) self->gpu->left_by_graphs_.push_back(std::move(owner));
  }
};

absl::Status Gpu::keep_for_graph(Owners owners, cudaGraph_t graph) {
  auto* const object = new GraphOwners{this, std::move(owners)};
  const cudaError_t error = api_.graph_retain(graph, object, GraphOwners::release);
  if (error != cudaSuccess) GraphOwners::release(object);
  return check(error, "tie memory to the graph");
}

bool Gpu::is_ordered_by(const std::shared_ptr<void>& owner, const StreamState& stream) {
  const Block* const block = std::get_deleter<Block>(owner);
  return block != nullptr && stream.graph == nullptr && block->shelf == Shelf(Home::stream, stream.id);
}

absl::Status Gpu::keep(Owners owners, const StreamState& stream, std::shared_ptr<Event> event) {
  if (owners.empty()) return absl::OkStatus();
  if (stream.graph != nullptr) return keep_for_graph(std::move(owners), stream.graph);
  const std::scoped_lock lock(kept_mutex_);
  kept_[stream.id].push_back({std::move(event), std::move(owners)});
  return absl::OkStatus();
}

void Gpu::release_finished(bool ask) {
  constexpr unsigned kCallsBetweenAsking = 64;
  Owners finished;  // Dropped after the lock.
  const std::scoped_lock lock(kept_mutex_);
  if (++calls_since_asking_ == kCallsBetweenAsking) ask = true;
  if (ask) calls_since_asking_ = 0;
  finished.swap(left_by_graphs_);
  for (auto stream = kept_.begin(); stream != kept_.end();) {
    std::deque<Kept>& queue = stream->second;
    // A stream runs in order, so its last event may speak for all.
    const auto is_done = [ask](const Kept& kept) {
      return ask ? kept.event->query().value_or(false) : kept.event->was_seen_done();
    };
    const bool are_all_done = !queue.empty() && is_done(queue.back());
    for (; !queue.empty() && (are_all_done || is_done(queue.front())); queue.pop_front()) {
      for (std::shared_ptr<void>& owner : queue.front().owners) finished.push_back(std::move(owner));
    }
    stream = ask && queue.empty() ? kept_.erase(stream) : std::next(stream);
  }
}

}  // namespace meshcomm::internal::cuda
