#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"

struct CUstream_st;

namespace meshcomm {

using Stream = CUstream_st*;  // cudaStream_t.

struct CallOptions {
  Stream stream = nullptr;                     // Where work on CUDA tensors is ordered.
  std::optional<absl::Duration> timeout = {};  // The world's when unset.
  std::string label = {};                      // Compared between ranks; shown in errors.
};

}  // namespace meshcomm
