// CUDA and NCCL called directly: the peer beside which meshcomm is timed on a GPU. The build picks raw_gpu.cc, or
// no_raw_gpu.cc with no CUDA toolkit.
#pragma once

#include <meshcomm/meshcomm.h>

namespace meshcomm::bench {

// Its calls take contiguous tensors and queue on stream().
class RawGpu {
 public:
  // Makes `device` the calling thread's current one.
  static absl::StatusOr<std::unique_ptr<RawGpu>> create(Device device);
  virtual ~RawGpu() = default;

  virtual std::string model() const = 0;
  virtual Stream stream() const = 0;
  virtual absl::Status synchronize() = 0;
  virtual absl::Status copy(const Tensor& to, const Tensor& from) = 0;
  virtual absl::Status record_event() = 0;

  // Collective over `group`. Makes a communicator of its members, in the mode that meshcomm uses, for the calls below.
  // Its work must not be in flight together with meshcomm's, nor on any member when this object is dropped.
  virtual absl::Status connect(const ProcessGroup& group) = 0;
  virtual absl::Status broadcast(const Tensor& in, const Tensor& out, GroupRank root) = 0;
  virtual absl::Status all_gather(const Tensor& in, const Tensor& out) = 0;
  virtual absl::Status sum_floats(const Tensor& tensor) = 0;
};

}  // namespace meshcomm::bench
