// The CUDA table: devices, memory, copies and our kernels. Its entries for streams, events and graphs are in streams.h.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>

#include "meshcomm/core/cuda/cuda_api.h"
#include "meshcomm/core/cuda/kernel_code.h"
#include "tests/simulator/streams.h"

namespace meshcomm::simulator {
namespace {

namespace cuda = internal::cuda;

cudaError_t driver_get_version(int* version) {
  *version = options_from_environment().driver ? CUDART_VERSION : 0;
  return cudaSuccess;
}

// For the calls that only give or take a value.
template <class Body>
cudaError_t plain_call(const char* function, Body body) {
  return cuda_call(function, [&] {
    body();
    return cudaSuccess;
  });
}

cudaError_t set_device(int device) {
  return cuda_call("cudaSetDevice", [&] {
    if (!machine().has_device(device)) return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
  });
}

cudaError_t get_device_properties(cudaDeviceProp* properties, int device) {
  return cuda_call("cudaGetDeviceProperties", [&] {
    if (!machine().has_device(device)) return cudaErrorInvalidDevice;
    const Options& options = machine().options;
    *properties = {};
    std::snprintf(properties->name, sizeof(properties->name), "Simulated GPU");
    std::snprintf(properties->uuid.bytes, sizeof(properties->uuid.bytes), "gpu %d", machine().gpus[device]);
    properties->pciBusID = machine().gpus[device] + 1;
    properties->major = options.compute_capability / 10;
    properties->minor = options.compute_capability % 10;
    properties->totalGlobalMem = static_cast<size_t>(options.memory_mib) << 20;
    properties->multiProcessorCount = 1;
    return cudaSuccess;
  });
}

cudaError_t allocate(void** memory, size_t bytes) {
  return cuda_call("cudaMalloc", [&] {
    if (const cudaError_t error = check_unsafe_call()) return error;
    *memory = bytes == 0 ? nullptr : allocate_memory(current_device, static_cast<int64_t>(bytes));
    return *memory == nullptr && bytes != 0 ? cudaErrorMemoryAllocation : cudaSuccess;
  });
}

// The real one may wait for the device or not, so this takes the worst of both: it waits, and that protects nothing.
cudaError_t release(void* memory) {
  return cuda_call("cudaFree", [&] {
    if (const cudaError_t error = check_unsafe_call()) return error;
    if (memory == nullptr) return cudaSuccess;
    const Block block = block_at(memory);
    check_host_access({memory, block.bytes, true}, "cudaFree");
    free_memory(memory);
    ++machine().counters.host_waits;
    wait_for(everything_queued_on(block.device));
    return cudaSuccess;
  });
}

std::map<const char*, size_t, std::greater<>>& pinned_blocks() {
  static auto& blocks = *new std::map<const char*, size_t, std::greater<>>;
  return blocks;
}

cudaError_t host_alloc(void** memory, size_t bytes, unsigned) {
  return cuda_call("cudaHostAlloc", [&] {
    if (const cudaError_t error = check_unsafe_call()) return error;
    *memory = std::memset(std::malloc(bytes), kPoison, bytes);
    pinned_blocks()[static_cast<const char*>(*memory)] = bytes;
    return cudaSuccess;
  });
}

bool is_pinned(const void* address, size_t bytes) {
  const auto* const first = static_cast<const char*>(address);
  const auto block = pinned_blocks().lower_bound(first);
  return block != pinned_blocks().end() && first + bytes <= block->first + block->second;
}

// With pageable memory, a copy from the host takes its bytes at once, and one to the host waits for the stream. With
// pinned memory it does neither.
cudaError_t memcpy_async(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
  constexpr char kName[] = "cudaMemcpyAsync";
  return cuda_call(kName, [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    const auto bytes = static_cast<int64_t>(size);
    if (bytes == 0) return cudaSuccess;
    const bool to_device = is_device_address(to);
    const bool from_device = is_device_address(from);
    const cudaMemcpyKind true_kind = from_device ? (to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
                                                 : (to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
    if (kind != cudaMemcpyDefault && kind != true_kind) violation(kName, " was given the wrong direction");
    if (true_kind != cudaMemcpyDeviceToDevice && stream->position.capture) violation("pageable memory was captured");
    if (conflict({to, bytes, true}, {from, bytes, false})) violation(kName, " was given buffers that overlap");

    const auto staged = std::make_shared<std::string>();
    const bool pinned = is_pinned(to, size) || is_pinned(from, size);
    if (!from_device && !pinned) staged->assign(static_cast<const char*>(from), size);
    Operation copy{kName};
    if (from_device) copy.accesses.push_back({from, bytes, false});
    if (to_device) copy.accesses.push_back({to, bytes, true});
    copy.prepare = [=, name = copy.name](bool) -> Step {
      void* const target = to_device ? backing_of(to, bytes, kAnyDevice, name) : to;
      const void* const source = from_device ? backing_of(from, bytes, kAnyDevice, name) : from;
      return [=] {
        std::memcpy(target, from_device || pinned ? source : staged->data(), size);
        return true;
      };
    };
    if (const cudaError_t error = enqueue(*stream, std::move(copy))) return error;
    if (pinned) {
      machine().counters.pinned_bytes += bytes;
      return cudaSuccess;
    }
    if (!to_device || !from_device) ++machine().counters.host_waits;
    if (!to_device) wait_for(stream->position.clock);
    return cudaSuccess;
  });
}

// Lazy loading may wait for the whole device.
void load_kernels_once() {
  static auto& loaded = *new std::set<int>;
  if (!loaded.insert(current_device).second) return;
  ++machine().counters.host_waits;
  wait_for(everything_queued_on(current_device));
}

template <class Args>
std::vector<Access> accesses_of(Args& args) {
  std::vector<Access> accesses;
  for_each_buffer(args, [&](auto& pointer, int64_t bytes, bool is_write) {
    accesses.push_back({pointer, bytes, is_write});
  });
  return accesses;
}

// Boxes may interleave without racing, so their gaps count. A GPU also faults on a unit that is not aligned.
std::vector<Access> accesses_of(cuda::CopyArgs& args) {
  std::vector<Access> accesses;
  for (const cuda::CopyBox& box : absl::MakeSpan(args.boxes, args.box_count)) {
    Access read{box.from, box.run_bytes, false};
    Access write{box.to, read.run_bytes, true};
    uintptr_t offsets = reinterpret_cast<uintptr_t>(box.from) | reinterpret_cast<uintptr_t>(box.to);
    for (const cuda::CopyAxis& axis : absl::MakeSpan(args.axes + box.first_axis, box.axis_count)) {
      read.axes.push_back({axis.length, axis.from_stride});
      write.axes.push_back({axis.length, axis.to_stride});
      if (axis.length > 1) offsets |= axis.from_stride | axis.to_stride;
    }
    if (offsets % box.unit_bytes != 0) violation("the copy kernel makes misaligned ", box.unit_bytes, "-byte accesses");
    accesses.push_back(std::move(read));
    accesses.push_back(std::move(write));
  }
  return accesses;
}

template <class Args>
cudaError_t launch(const char* name, const Args& given, cudaStream_t handle) {
  return cuda_call("cudaLaunchKernel", [&] {
    const std::shared_ptr<Stream> stream = find_stream(handle);
    if (stream->device != current_device) return cudaErrorInvalidResourceHandle;
    if (block_count(given) < 1 || block_count(given) > INT32_MAX) return cudaErrorInvalidConfiguration;
    load_kernels_once();
    const auto args = std::make_shared<Args>(given);
    const auto prepare = [args, name, device = current_device](bool) -> Step {
      const auto on_host = std::make_shared<Args>(*args);
      for_each_buffer(*on_host,
                      [&](auto& pointer, int64_t bytes, bool) { pointer = backing_of(pointer, bytes, device, name); });
      return [on_host] {
        cuda::run_on_host(*on_host);
        return true;
      };
    };
    return enqueue(*stream, {name, Operation::Kind::kernel, accesses_of(*args), prepare});
  });
}

cudaError_t launch_host_func(cudaStream_t handle, cudaHostFn_t function, void* argument) {
  return cuda_call("cudaLaunchHostFunc", [&] {
    const auto prepare = [=](bool) -> Step {
      return [=, has_returned = std::shared_ptr<bool>()]() mutable {
        if (has_returned) return *has_returned;
        has_returned = std::make_shared<bool>(false);
        call_back([=] {
          function(argument);
          const std::scoped_lock lock(machine().mutex);
          *has_returned = true;
          machine().doorbell.ring();
        });
        return false;
      };
    };
    return enqueue(*find_stream(handle), {.name = "cudaLaunchHostFunc", .prepare = prepare});
  });
}

constexpr cuda::CudaApi kTable = {
    .get_error_string = cudaGetErrorString,
    .driver_get_version = driver_get_version,
    .get_device_count =
        [](int* count) {
          return plain_call("cudaGetDeviceCount", [&] { *count = static_cast<int>(machine().gpus.size()); });
        },
    .get_device = [](int* device) { return plain_call("cudaGetDevice", [&] { *device = current_device; }); },
    .set_device = set_device,
    .get_device_properties = get_device_properties,
    .device_synchronize =
        [] { return cuda_call("cudaDeviceSynchronize", [] { return synchronize_device(current_device); }); },
    .malloc = allocate,
    .free = release,
    .host_alloc = host_alloc,
    .memcpy_async = memcpy_async,
    .stream_create_with_priority = stream_create,
    .stream_destroy = stream_destroy,
    .stream_get_id = stream_get_id,
    .stream_synchronize =
        [](cudaStream_t stream) {
          return cuda_call("cudaStreamSynchronize", [&] { return synchronize(*find_stream(stream)); });
        },
    .stream_wait_event = stream_wait_event,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .stream_get_capture_info = stream_get_capture_info,
    .thread_exchange_stream_capture_mode =
        [](cudaStreamCaptureMode* mode) {
          return plain_call("cudaThreadExchangeStreamCaptureMode", [&] { std::swap(*mode, thread_capture_mode); });
        },
    .graph_retain = graph_retain,
    .load_kernels = [] { return plain_call("cudaFuncGetAttributes", load_kernels_once); },
    .launch_copy = [](const auto& args, cudaStream_t stream) { return launch("the copy kernel", args, stream); },
    .launch_reduce = [](const auto& args, cudaStream_t stream) { return launch("the reduce kernel", args, stream); },
    .launch_fill = [](const auto& args, cudaStream_t stream) { return launch("the fill kernel", args, stream); },
    .launch_cast = [](const auto& args, cudaStream_t stream) { return launch("the cast kernel", args, stream); },
    .stream_begin_capture = stream_begin_capture,
    .stream_end_capture = stream_end_capture,
    .graph_instantiate = graph_instantiate,
    .graph_launch = graph_launch,
    .graph_exec_destroy = graph_exec_destroy,
    .graph_destroy = graph_destroy,
    .launch_host_func = launch_host_func,
};

}  // namespace
}  // namespace meshcomm::simulator

extern "C" const meshcomm::internal::cuda::CudaApi* meshcomm_cuda_api() { return &meshcomm::simulator::kTable; }
