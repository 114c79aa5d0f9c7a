#include "meshcomm/backends/nccl/nccl_api.h"

#include <dlfcn.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/core/cuda/cuda_api.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::nccl {
namespace {

absl::Status unusable(const std::string& reason) {
  return absl::FailedPreconditionError(absl::StrCat(
      reason, ". Install NCCL ", version_text(kOldestVersion),
      " or later, or name its libnccl.so.2 in MESHCOMM_NCCL_LIBRARY, or set MESHCOMM_DEVICE=cpu to run on the CPU."));
}

absl::StatusOr<const NcclApi*> load() {
  MESHCOMM_ASSIGN_OR_RETURN(void* library, cuda::open_named_library());
  if (library == nullptr) library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return unusable(absl::StrCat("NCCL cannot be loaded: ", dlerror()));

  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function& entry, const char* name) {
    entry = reinterpret_cast<Function>(dlsym(library, name));
    if (entry == nullptr) missing = name;
  };
  NcclApi api;
  decltype(&ncclGetVersion) get_version = nullptr;
  find(get_version, "ncclGetVersion");
  if (get_version == nullptr || get_version(&api.version) != ncclSuccess) {
    return unusable("the library that was loaded as NCCL does not say its version");
  }
  if (api.version < kOldestVersion) return unusable(absl::StrCat("NCCL ", version_text(api.version), " is too old"));

  find(api.get_error_string, "ncclGetErrorString");
  find(api.get_last_error, "ncclGetLastError");
  find(api.get_unique_id, "ncclGetUniqueId");
  find(api.comm_init_rank_config, "ncclCommInitRankConfig");
  find(api.comm_split, "ncclCommSplit");
  find(api.comm_get_async_error, "ncclCommGetAsyncError");
  find(api.comm_finalize, "ncclCommFinalize");
  find(api.comm_destroy, "ncclCommDestroy");
  find(api.comm_abort, "ncclCommAbort");
  find(api.group_start, "ncclGroupStart");
  find(api.group_end, "ncclGroupEnd");
  find(api.broadcast, "ncclBroadcast");
  find(api.all_reduce, "ncclAllReduce");
  find(api.reduce, "ncclReduce");
  find(api.all_gather, "ncclAllGather");
  find(api.reduce_scatter, "ncclReduceScatter");
  find(api.send, "ncclSend");
  find(api.recv, "ncclRecv");
  if (missing != nullptr) return unusable(absl::StrCat("NCCL ", version_text(api.version), " lacks ", missing));

  if (api.version >= NCCL_VERSION(2, 28, 3)) {
    find(api.all_to_all, "ncclAlltoAll");
    find(api.gather, "ncclGather");
    find(api.scatter, "ncclScatter");
  }
  return new NcclApi(api);
}

}  // namespace

absl::StatusOr<const NcclApi*> load_nccl_api() {
  static const auto* const table = new absl::StatusOr<const NcclApi*>(load());
  return *table;
}

ncclResult_t async_state(const NcclApi& api, ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = api.comm_get_async_error(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

absl::Status nccl_error(const NcclApi& api, ncclResult_t result, const char* action) {
  const char* const last = api.get_last_error(nullptr);
  const absl::string_view account = absl::StripAsciiWhitespace(last == nullptr ? "" : last);
  const absl::StatusCode code = result == ncclRemoteError    ? absl::StatusCode::kUnavailable
                                : result == ncclInvalidUsage ? absl::StatusCode::kFailedPrecondition
                                                             : absl::StatusCode::kInternal;
  return {code, absl::StrCat("NCCL could not ", action, ": ", api.get_error_string(result), ".",
                             account.empty() ? "" : " Its last error was: ", account)};
}

// Before 2.9, the minor version had one digit.
std::string version_text(int version) {
  const int major_unit = version < 10000 ? 1000 : 10000;
  return absl::StrCat(version / major_unit, ".", version % major_unit / 100, ".", version % 100);
}

}  // namespace meshcomm::internal::nccl
