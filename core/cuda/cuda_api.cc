#include "meshcomm/core/cuda/cuda_api.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/cuda/kernels.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::cuda {
namespace {

cudaError_t graph_retain(cudaGraph_t graph, void* object, cudaHostFn_t release) {
  cudaUserObject_t handle = nullptr;
  const cudaError_t error = cudaUserObjectCreate(&handle, object, release, 1, cudaUserObjectNoDestructorSync);
  return error != cudaSuccess ? error : cudaGraphRetainUserObject(graph, handle, 1, cudaGraphUserObjectMove);
}

// The runtime's function has further parameters, which differ between its versions.
cudaError_t stream_get_capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                    cudaGraph_t* graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

// A failure that we handle must not be left for the caller's own cudaGetLastError.
cudaError_t malloc_quietly(void** memory, size_t bytes) {
  const cudaError_t error = cudaMalloc(memory, bytes);
  if (error == cudaErrorMemoryAllocation) cudaGetLastError();
  return error;
}

constexpr CudaApi kRuntime = {
    .get_error_string = cudaGetErrorString,
    .driver_get_version = cudaDriverGetVersion,
    .get_device_count = cudaGetDeviceCount,
    .get_device = cudaGetDevice,
    .set_device = cudaSetDevice,
    .get_device_properties = cudaGetDeviceProperties,
    .device_synchronize = cudaDeviceSynchronize,
    .malloc = malloc_quietly,
    .free = cudaFree,
    .host_alloc = cudaHostAlloc,
    .memcpy_async = cudaMemcpyAsync,
    .stream_create_with_priority = cudaStreamCreateWithPriority,
    .stream_destroy = cudaStreamDestroy,
    .stream_get_id = cudaStreamGetId,
    .stream_synchronize = cudaStreamSynchronize,
    .stream_wait_event = cudaStreamWaitEvent,
    .event_create = cudaEventCreateWithFlags,
    .event_destroy = cudaEventDestroy,
    .event_record = cudaEventRecord,
    .event_query = cudaEventQuery,
    .stream_get_capture_info = stream_get_capture_info,
    .thread_exchange_stream_capture_mode = cudaThreadExchangeStreamCaptureMode,
    .graph_retain = graph_retain,
    .load_kernels = load_kernels,
    .launch_copy = launch_copy,
    .launch_reduce = launch_reduce,
    .launch_fill = launch_fill,
    .launch_cast = launch_cast,
    .stream_begin_capture = cudaStreamBeginCapture,
    .stream_end_capture = cudaStreamEndCapture,
    .graph_instantiate = cudaGraphInstantiate,
    .graph_launch = cudaGraphLaunch,
    .graph_exec_destroy = cudaGraphExecDestroy,
    .graph_destroy = cudaGraphDestroy,
    .launch_host_func = cudaLaunchHostFunc,
};

absl::StatusOr<const CudaApi*> choose_table() {
  MESHCOMM_ASSIGN_OR_RETURN(void* const library, open_named_library());
  void* const substitute = library == nullptr ? nullptr : dlsym(library, "meshcomm_cuda_api");
  return substitute == nullptr ? &kRuntime : reinterpret_cast<const CudaApi* (*)()>(substitute)();
}

}  // namespace

absl::StatusOr<void*> open_named_library() {
  const std::optional<std::string> path = nccl_library_setting();
  if (!path) return nullptr;
  if (void* const library = dlopen(path->c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  return absl::FailedPreconditionError(absl::StrCat("MESHCOMM_NCCL_LIBRARY is \"", *path,
                                                    "\", which cannot be loaded: ", dlerror(),
                                                    ". Give the path of libnccl.so.2, or unset it."));
}

absl::StatusOr<const CudaApi*> load_cuda_api() {
  static const auto* const table = new absl::StatusOr<const CudaApi*>(choose_table());
  return *table;
}

}  // namespace meshcomm::internal::cuda
