// Every call that meshcomm makes to NCCL, as one table.
//
// It is filled once for a process, at its first use, by dlsym under NCCL's own names, from the library that
// MESHCOMM_NCCL_LIBRARY names or else from libnccl.so.2. A simulator exports those names, and the CUDA table too
// (core/cuda/cuda_api.h). An optional entry is null if its symbol is absent or ncclGetVersion is below the version
// that added it.
//
// How the backend uses them:
// - A group has a non-blocking communicator, from a unique id that group rank 0 makes, and a blocking child of it that
//   shares its resources and takes all the calls. launch_queue.h says why. NCCL_COMM_BLOCKING overrides both modes.
// - No two threads are ever inside one communicator. Whoever gets ncclInProgress polls until it ends, or aborts.
// - All launches on a device are chained by events, so no two of them run at once.
// - Communicators that are aborted together are aborted in one group. When a graph that captured one of them is alive,
//   that happens on a thread of its own: the kernels quit at once, and the call returns when the graph is destroyed.
// - A healthy communicator also ends by abort, once its peers have finished all that involves it. ncclCommDestroy would
//   need every rank of the host to take part, in one order, and any rank may leave first.
// - Ranks whose calls differ are found while or after those calls run, unless MESHCOMM_CHECK is strict.
#pragma once

#include <nccl.h>

#include <string>

#include "absl/status/statusor.h"

namespace meshcomm::internal::nccl {

// In older ones, aborting a parent wipes the job of the thread that is inside its child.
inline constexpr int kOldestVersion = NCCL_VERSION(2, 26, 2);

struct NcclApi {
  int version = 0;  // From ncclGetVersion.

  decltype(&ncclGetErrorString) get_error_string = nullptr;
  decltype(&ncclGetLastError) get_last_error = nullptr;
  decltype(&ncclGetUniqueId) get_unique_id = nullptr;
  decltype(&ncclCommInitRankConfig) comm_init_rank_config = nullptr;
  decltype(&ncclCommSplit) comm_split = nullptr;
  decltype(&ncclCommGetAsyncError) comm_get_async_error = nullptr;
  decltype(&ncclCommFinalize) comm_finalize = nullptr;  // This and the next are for tests and benchmarks.
  decltype(&ncclCommDestroy) comm_destroy = nullptr;
  decltype(&ncclCommAbort) comm_abort = nullptr;

  decltype(&ncclGroupStart) group_start = nullptr;
  decltype(&ncclGroupEnd) group_end = nullptr;
  decltype(&ncclBroadcast) broadcast = nullptr;
  decltype(&ncclAllReduce) all_reduce = nullptr;
  decltype(&ncclReduce) reduce = nullptr;
  decltype(&ncclAllGather) all_gather = nullptr;
  decltype(&ncclReduceScatter) reduce_scatter = nullptr;
  decltype(&ncclSend) send = nullptr;
  decltype(&ncclRecv) recv = nullptr;

  // Optional, from 2.28.3: ncclAlltoAll, ncclGather and ncclScatter. An older nccl.h does not declare them.
  using Rooted = ncclResult_t (*)(const void* in, void* out, size_t count, ncclDataType_t, int root, ncclComm_t,
                                  cudaStream_t);
  ncclResult_t (*all_to_all)(const void* in, void* out, size_t count, ncclDataType_t, ncclComm_t,
                             cudaStream_t) = nullptr;
  Rooted gather = nullptr;
  Rooted scatter = nullptr;
};

// This process's table, which is never unloaded. A library that is missing or too old gives an error that says what to
// do. It needs no driver.
absl::StatusOr<const NcclApi*> load_nccl_api();

// How the communicator's last call and its transport stand, or why NCCL cannot say.
ncclResult_t async_state(const NcclApi& api, ncclComm_t comm);

// "could not `action`: ...", with NCCL's own account of its last error.
absl::Status nccl_error(const NcclApi& api, ncclResult_t result, const char* action);

std::string version_text(int version);  // "2.28.9"

}  // namespace meshcomm::internal::nccl
