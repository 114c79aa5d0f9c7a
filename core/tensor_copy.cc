// Tensor's copies, within a device and between two.
#include "absl/strings/str_cat.h"
#include "meshcomm/core/cuda/device_ops.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/local_ops.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/tensor.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm {
namespace {

absl::Status copy_within_device(const Tensor& to, const Tensor& from, Stream stream) {
  const internal::BoxCopy copy = internal::plan_copy(to, from);
  MESHCOMM_RETURN_IF_ERROR(internal::copy_boxes({&copy, 1}, to.device(), stream));
  return to.device().is_cuda() ? internal::keep_until_done({to, from}, stream) : absl::OkStatus();
}

// Only flat buffers cross the bus, so a strided side is packed or unpacked on its own device. `stream` belongs to the
// source if that is on a GPU, so a second GPU uses its default stream.
absl::Status copy_between_devices(const Tensor& to, Tensor from, Stream stream) {
  if (!from.is_contiguous()) {
    MESHCOMM_ASSIGN_OR_RETURN(Tensor packed, internal::empty_for_stream(to.shape(), to.dtype(), from.device(), stream));
    MESHCOMM_RETURN_IF_ERROR(copy_within_device(packed, from, stream));
    from = std::move(packed);
  }
  Tensor landing = to;
  if (!to.is_contiguous()) {
    MESHCOMM_ASSIGN_OR_RETURN(landing, Tensor::empty(to.shape(), to.dtype(), to.device()));
  }
  MESHCOMM_RETURN_IF_ERROR(
      internal::cuda::copy_between(landing.data(), to.device(), from.data(), from.device(), to.nbytes(), stream));
  if (to.is_contiguous()) return absl::OkStatus();
  if (to.device().is_cpu()) return copy_within_device(to, landing, stream);
  if (from.device().is_cuda()) stream = nullptr;
  MESHCOMM_RETURN_IF_ERROR(copy_within_device(to, landing, stream));
  return internal::cuda::synchronize(to.device(), stream);
}

}  // namespace

absl::Status Tensor::copy_from(const Tensor& source, const CallOptions& options) const {
  if (!state_ || !source.state_) return internal::empty_handle_error("Tensor");
  if (shape() != source.shape() || dtype() != source.dtype()) {
    return absl::InvalidArgumentError(absl::StrCat("copy_from: cannot copy ", to_string(source), " into ",
                                                   to_string(*this), ": shapes and dtypes must be equal."));
  }
  if (device().is_meta() || source.device().is_meta()) {
    return absl::FailedPreconditionError(absl::StrCat("copy_from: the ", device().is_meta() ? "target" : "source",
                                                      " is a meta tensor, which has no storage."));
  }
  if (state_->overlaps_itself) return internal::with_context(internal::self_overlap_error(*state_), "copy_from");
  if (numel() == 0) return absl::OkStatus();
  if (device() != source.device()) return copy_between_devices(*this, source, options.stream);
  if (internal::same_view(*state_, *source.state_)) return absl::OkStatus();
  if (internal::overlap(*state_, *source.state_)) {
    return absl::InvalidArgumentError("copy_from: the target overlaps the source. Copy through a third tensor.");
  }
  return copy_within_device(*this, source, options.stream);
}

absl::StatusOr<Tensor> Tensor::to(Device device, const CallOptions& options) const {
  if (!state_) return internal::empty_handle_error("Tensor");
  if (device == state_->device) return *this;
  MESHCOMM_ASSIGN_OR_RETURN(Tensor copy, empty(shape(), dtype(), device));
  if (!device.is_meta()) MESHCOMM_RETURN_IF_ERROR(copy.copy_from(*this, options));
  return copy;
}

absl::Status Tensor::check_readable_as(DType dtype) const {
  if (!state_) return internal::empty_handle_error("Tensor");
  if (device().is_meta()) return absl::FailedPreconditionError("to_vector: a meta tensor has no values.");
  if (dtype == state_->dtype) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("to_vector: the tensor holds ", to_string(state_->dtype), ", not ", to_string(dtype), "."));
}

absl::Status Tensor::read_into(void* values, const CallOptions& options) const {
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor target, view(values, shape(), dtype(), Device::cpu()));
  return target.copy_from(*this, options);
}

}  // namespace meshcomm
