#pragma once

#include "absl/functional/function_ref.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// Calls `open`, which must not wait, and keeps its socket from any child that fork() makes: there the descriptor
// refers to nothing useful. A child that held a rank's sockets open would hide the rank's death from its peers.
// It leaves errno as `open` did.
FileDescriptor open_for_this_process(absl::FunctionRef<int()> open);

}  // namespace meshcomm::internal
