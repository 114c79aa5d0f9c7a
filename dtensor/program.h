#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/box_copy.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/tiling.h"
#include "meshcomm/mesh/mesh_state.h"

namespace meshcomm::internal {

// The bytes of the element that `op` leaves any other unchanged by.
std::vector<std::byte> identity_of(DType dtype, ReduceOp op);

// An address in one of the buffers that a Program is given when it runs.
struct Place {
  int buffer = 0;
  int64_t offset = 0;  // Bytes.

  Place operator+(int64_t bytes) const { return {buffer, offset + bytes}; }
  friend bool operator==(Place, Place) = default;
};

// A strided tensor, which a Region's local offsets index.
struct Array {
  Place place;
  Shape strides;
  DType dtype;

  Place place_of(Dims local_offset) const;
  // Where `region` starts, if its elements lie row-major with no gaps.
  std::optional<Place> flat(const Region& region) const;
};

// The groups that a Program is given when it runs. It holds none, so a cached one keeps no mesh alive.
struct Groups {
  // Names one of them: a mesh's group over `dims`, or with no dims the one for sends and recvs.
  struct Via {
    MeshDims dims = {};
    bool on_source_mesh = false;
  };

  const ProcessGroup& operator[](const Via& via) const {
    return via.dims.empty() ? *exchanges : (via.on_source_mesh ? source : target)->group(via.dims);
  }

  const MeshState *source = nullptr, *target = nullptr;
  const ProcessGroup* exchanges = nullptr;
};

// A list of local steps and batches of operations, written once and run on any buffers without allocating. One thread
// at a time may run it.
class Program {
 public:
  explicit Program(Device device) : device_(device) {}

  // The two regions have runs of the same lengths. Consecutive copies run together, unless a fence parts them.
  void copy(const Array& to, const Region& to_region, const Array& from, const Region& from_region);
  void pack(Place to, const Array& from, const Region& region);
  void unpack(const Array& to, const Region& region, Place from);
  void fence();
  void blank(const Array& to, Dims shape, ReduceOp op);  // Writes the identity of `op`.
  void reduce(Place to, std::vector<Place> terms, int64_t count, DType dtype, ReduceOp op);
  void cast(Place to, DType to_dtype, Place from, DType from_dtype, int64_t count);

  // An argument for communicate(). Each run points it at that run's buffer.
  Tensor view(Place place, Dims shape, DType dtype, Dims strides = {});
  void communicate(Groups::Via via, std::vector<Op> ops);

  bool empty() const { return steps_.empty(); }
  // Only a program that communicates needs the last two.
  absl::Status run(absl::Span<std::byte* const> buffers, const CallOptions& options, const Groups& groups = {},
                   Origin origin = {});
  // In place of run(), on a rank that refuses the call: sends the peers of each batch a RefusalLedger's notice.
  void tell_peers(const Groups& groups, const std::string& notice) const;
  // Fails the groups of the batches from `first_step` on, whose peers would otherwise wait until their deadline.
  void abandon(const Groups& groups, const absl::Status& cause, size_t first_step = 0) const;

 private:
  struct Copies {
    std::vector<BoxCopy> boxes;
    std::vector<std::pair<Place, Place>> places;  // To and from.
  };
  struct Fill {
    Place to;
    std::vector<std::byte> element;
    int64_t count;
  };
  struct Reduce {
    Place to;
    std::vector<Place> terms;
    std::vector<const std::byte*> inputs;
    int64_t count;
    DType dtype;
    ReduceOp op;
  };
  struct Cast {
    Place to, from;
    DType to_dtype, from_dtype;
    int64_t count;
  };
  struct Batch {
    Groups::Via via;
    std::vector<Op> ops;
  };
  struct Runner;

  void add_copy(Place to, Dims to_strides, Place from, Dims from_strides, Dims shape, DType dtype);

  Device device_;
  std::vector<std::variant<Copies, Fill, Reduce, Cast, Batch>> steps_;
  std::vector<std::pair<Tensor, Place>> views_;
};

// Hands out a scratch buffer from its start.
class ScratchSpace {
 public:
  ScratchSpace(Place start, int64_t alignment) : start_(start), alignment_(alignment) {}
  Place take(int64_t bytes);
  int64_t used() const { return used_; }

 private:
  Place start_;
  int64_t alignment_;
  int64_t used_ = 0;
};

// All of a tensor of `shape`.
Region whole_region(Dims shape);

}  // namespace meshcomm::internal
