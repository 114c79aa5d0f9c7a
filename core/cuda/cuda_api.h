// Every call that meshcomm makes to the CUDA runtime, kernel launches included, as one table.
//
// The table is chosen once for a process, at its first use. If MESHCOMM_NCCL_LIBRARY names a library that exports
//
//     extern "C" const meshcomm::internal::cuda::CudaApi* meshcomm_cuda_api();
//
// it is the one that this function returns; otherwise it is the real runtime's. So one variable puts any program on a
// simulator, which must be built from the same version of this header. Any thread may call any entry.
#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/statusor.h"
#include "meshcomm/core/cuda/kernel_args.h"

namespace meshcomm::internal::cuda {

// An entry is the runtime's function of that name, less the "cuda" and any "WithFlags", unless it says otherwise.
struct CudaApi {
  const char* (*get_error_string)(cudaError_t);
  cudaError_t (*driver_get_version)(int* version);
  cudaError_t (*get_device_count)(int* count);
  cudaError_t (*get_device)(int* device);
  cudaError_t (*set_device)(int device);
  cudaError_t (*get_device_properties)(cudaDeviceProp* properties, int device);
  cudaError_t (*device_synchronize)();

  // The pool is our own, so there is no cudaMallocAsync. Under capture, malloc is called in relaxed mode.
  cudaError_t (*malloc)(void** memory, size_t bytes);
  cudaError_t (*free)(void* memory);
  cudaError_t (*host_alloc)(void** memory, size_t bytes, unsigned flags);  // What it gives is never freed.
  // The host's side is pageable memory, or from host_alloc.
  cudaError_t (*memcpy_async)(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);

  // A stream may be null, cudaStreamLegacy or cudaStreamPerThread wherever the runtime allows it.
  cudaError_t (*stream_create_with_priority)(cudaStream_t* stream, unsigned flags, int priority);
  cudaError_t (*stream_destroy)(cudaStream_t stream);
  cudaError_t (*stream_get_id)(cudaStream_t stream, unsigned long long* id);  // Never called under capture.
  cudaError_t (*stream_synchronize)(cudaStream_t stream);
  cudaError_t (*stream_wait_event)(cudaStream_t stream, cudaEvent_t event, unsigned flags);

  cudaError_t (*event_create)(cudaEvent_t* event, unsigned flags);
  cudaError_t (*event_destroy)(cudaEvent_t event);
  cudaError_t (*event_record)(cudaEvent_t event, cudaStream_t stream);
  cudaError_t (*event_query)(cudaEvent_t event);

  // `id` and `graph` are written only while the capture is active.
  cudaError_t (*stream_get_capture_info)(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                         cudaGraph_t* graph);
  cudaError_t (*thread_exchange_stream_capture_mode)(cudaStreamCaptureMode* mode);
  // cudaUserObjectCreate, then cudaGraphRetainUserObject with cudaGraphUserObjectMove. Some time after the graph and
  // all its instances are destroyed and their launches have ended, some thread calls release(object), which must not
  // call CUDA. After an error it is never called.
  cudaError_t (*graph_retain)(cudaGraph_t graph, void* object, cudaHostFn_t release);

  // Loads all our kernels on the current device, so that no launch has to: loading may wait for the whole device.
  cudaError_t (*load_kernels)();
  // Each copies its arguments and queues one kernel on the current device. kernel_code.h says what the kernel does.
  cudaError_t (*launch_copy)(const CopyArgs& args, cudaStream_t stream);
  cudaError_t (*launch_reduce)(const ReduceArgs& args, cudaStream_t stream);
  cudaError_t (*launch_fill)(const FillArgs& args, cudaStream_t stream);
  cudaError_t (*launch_cast)(const CastArgs& args, cudaStream_t stream);

  // The library calls none of these. Tests and benchmarks do, in the part of its user.
  cudaError_t (*stream_begin_capture)(cudaStream_t stream, cudaStreamCaptureMode mode);
  cudaError_t (*stream_end_capture)(cudaStream_t stream, cudaGraph_t* graph);
  cudaError_t (*graph_instantiate)(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long flags);
  cudaError_t (*graph_launch)(cudaGraphExec_t instance, cudaStream_t stream);
  cudaError_t (*graph_exec_destroy)(cudaGraphExec_t instance);
  cudaError_t (*graph_destroy)(cudaGraph_t graph);
  cudaError_t (*launch_host_func)(cudaStream_t stream, cudaHostFn_t function, void* argument);
};

// This process's table, which is never unloaded. Fails only if MESHCOMM_NCCL_LIBRARY cannot be loaded.
absl::StatusOr<const CudaApi*> load_cuda_api();

// The dlopen handle of the library that MESHCOMM_NCCL_LIBRARY names; null when that is unset.
absl::StatusOr<void*> open_named_library();

}  // namespace meshcomm::internal::cuda
