#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/box_copy.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/tiling.h"

namespace meshcomm::internal {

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

  // Where `region` starts, if its elements lie row-major with no gaps.
  std::optional<Place> flat(const Region& region) const;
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
  void communicate(ProcessGroup group, std::vector<Op> ops);

  bool empty() const { return steps_.empty(); }
  absl::Status run(absl::Span<std::byte* const> buffers, const CallOptions& options, Origin origin);
  // For a rank that cannot do its part. It makes each batch with no data and with `reason` as the label, so that its
  // peers fail at once and show it. If they all refuse for that reason, the groups stay in order.
  void refuse(const char* reason, CallOptions options, Origin origin) const;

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
    ProcessGroup group;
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
