#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/collectives/process_group.h"
#include "meshcomm/core/call_options.h"
#include "meshcomm/core/work.h"
#include "meshcomm/dtensor/state_dict.h"

namespace meshcomm::checkpoint {

using Metadata = std::map<std::string, std::string>;

struct LoadOptions {
  bool allow_missing = false;  // Leave alone an entry of `state` that the checkpoint lacks.
  bool cast = false;           // Convert between floating-point dtypes; otherwise they must match.
};

struct Loaded {
  Metadata metadata;
  std::vector<std::string> missing;  // This member's entries that the checkpoint lacks. Sorted.
  std::vector<std::string> unused;   // The checkpoint's tensors that no member named. Sorted.
};

// A meta Tensor for each stored tensor, with tied names sharing one. It reads no elements, and never communicates.
// `path` is a checkpoint's directory, a .safetensors file or a Hugging Face model directory.
absl::StatusOr<StateDict> describe(const std::filesystem::path& path);

// Collective over the group. Each member passes what it holds, and reads only that. A meta entry gets storage on the
// world's device. Tied entries are read once, from the first of their names that is stored.
//
// An error on one member is an error on all, and the group still works after it. No tensor has changed then, unless
// reading the elements failed: that leaves meta entries as they were, and the values of the others undefined.
absl::StatusOr<Loaded> load(const ProcessGroup& group, const std::filesystem::path& path, StateDict& state,
                            const LoadOptions& options = {}, const CallOptions& call_options = {});

// Collective over the group, whose members must share a file system. Each passes what it holds, and every element is
// written once. Of a Partial, the reduced value is saved. The metadata is the union of the members'.
//
// `directory` must be absent or empty. OK means that the checkpoint is durable. An error on one member is an error on
// all, and the group still works after it. Whatever happens, the checkpoint is absent or whole.
absl::Status save(const ProcessGroup& group, const std::filesystem::path& directory, const StateDict& state,
                  const Metadata& metadata = {}, const CallOptions& options = {});

// The same, but it returns once this member has copied what it is to write, and `state` may be changed again. The group
// is free for other calls meanwhile, except that a save or latest() first waits for this one. The Work ends when the
// checkpoint is durable. Closing the world waits for it too, and reports a failure that nobody has waited for.
absl::StatusOr<Work> start_save(const ProcessGroup& group, const std::filesystem::path& directory,
                                const StateDict& state, const Metadata& metadata = {}, const CallOptions& options = {});

// Collective over the group. The complete checkpoint in `parent` that was saved last; NotFound when there is none.
absl::StatusOr<std::filesystem::path> latest(const ProcessGroup& group, const std::filesystem::path& parent);

}  // namespace meshcomm::checkpoint
