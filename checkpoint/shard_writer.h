// One member's part of a save. It never communicates.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/checkpoint/checkpoint.h"
#include "meshcomm/checkpoint/holdings.h"
#include "meshcomm/checkpoint/host_stage.h"
#include "meshcomm/checkpoint/partial_directory.h"
#include "meshcomm/checkpoint/save_plan.h"

namespace meshcomm::internal {

// Whatever about a state and its metadata a member can find wrong alone.
absl::Status check_savable(const StateDict& state, const checkpoint::Metadata& metadata);

// Its steps come in the order below. It holds tensors, but no handle to a mesh or world.
class ShardWriter {
 public:
  explicit ShardWriter(Stream stream) : stream_(stream) {}

  // Of a state that has passed check_savable and has no Partial. With `compare`, small plain tensors get a digest.
  absl::StatusOr<SaveListing> list(const StateDict& state, bool compare);
  // Lets go of what others are to write.
  absl::Status accept(const std::vector<FileOrder>& orders);
  // Optional. Copies the rest to host memory and lets go of it too.
  absl::Status take_snapshot();
  // Returns when the files are durable. It asks `interrupted` between runs of bytes.
  absl::StatusOr<std::vector<ManifestContents::File>> write(const PartialDirectory& directory,
                                                            absl::FunctionRef<absl::Status()> interrupted);

 private:
  struct Held {
    DType dtype;
    std::vector<Pieces::Piece> pieces = {};
    std::optional<BoxIndex> index = {};  // Of several pieces.
  };
  struct File {
    std::string name, header;
    std::vector<Tensor> data;
  };

  absl::StatusOr<uint64_t> digest_of(const Tensor& tensor);
  static absl::StatusOr<Tensor> view_of(const Held& held, const Extent& block);

  Stream stream_;
  HostStage stage_;
  std::map<std::string, Held> held_;
  std::vector<File> files_;
};

}  // namespace meshcomm::internal
