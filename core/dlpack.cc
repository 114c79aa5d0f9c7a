#include "meshcomm/core/dlpack.h"

#include <dlpack/dlpack.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm {
namespace {

// Numbers, because old headers lack some of the names. An element's bits are its dtype's size.
constexpr std::pair<DType, uint8_t> kTypeCodes[] = {
    {DType::int8, 0},        {DType::int16, 0},      {DType::int32, 0},   {DType::int64, 0},
    {DType::uint8, 1},       {DType::uint16, 1},     {DType::uint32, 1},  {DType::uint64, 1},
    {DType::float16, 2},     {DType::float32, 2},    {DType::float64, 2}, {DType::bfloat16, 4},
    {DType::complex64, 5},   {DType::complex128, 5}, {DType::boolean, 6}, {DType::float8_e4m3fn, 10},
    {DType::float8_e5m2, 12}};
constexpr int32_t kCpu = 1, kCuda = 2, kPinned = 3, kManaged = 13;

absl::StatusOr<DType> dtype_from(DLDataType type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (code == type.code && size_of(dtype) * 8 == type.bits && type.lanes == 1) return dtype;
  }
  return absl::InvalidArgumentError(absl::StrCat("no DType has code ", type.code, ", ", type.bits, " bits and ",
                                                 type.lanes, " lanes. To move its bytes, view the tensor as uint8."));
}

absl::StatusOr<Device> device_from(const DLDevice& device) {
  int32_t type = 0;  // A newer sender's value may be beyond this header's enum.
  std::memcpy(&type, &device.device_type, sizeof(type));
  if (type == kCpu || type == kPinned) return Device::cpu();
  if (type == kCuda || type == kManaged) return Device::cuda(device.device_id);
  return absl::InvalidArgumentError(absl::StrCat("device type ", type, " is neither the CPU nor CUDA."));
}

absl::StatusOr<Tensor> view_of(const DLTensor& source, std::shared_ptr<void> owner) {
  MESHCOMM_ASSIGN_OR_RETURN(const DType dtype, dtype_from(source.dtype));
  MESHCOMM_ASSIGN_OR_RETURN(const Device device, device_from(source.device));
  if (source.ndim < 0 || (source.ndim > 0 && source.shape == nullptr)) {
    return absl::InvalidArgumentError(absl::StrCat("ndim is ", source.ndim, ", and there is no shape of that length."));
  }
  const Dims shape(source.shape, source.ndim);
  Shape strides;
  if (source.strides != nullptr) strides.assign(source.strides, source.strides + source.ndim);
  // NumPy leaves a negative stride on a flipped dim even when there is nothing to step to.
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (shape[dim] <= 1 && strides[dim] < 0) strides[dim] = 1;
  }
  std::byte* const first = source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + source.byte_offset;
  return Tensor::view(first, shape, dtype, device, strides, std::move(owner));
}

struct Export {
  Tensor tensor;
  Shape shape, strides;  // The receiver gets pointers that are not const.
  DLManagedTensor managed;
};

}  // namespace

absl::StatusOr<Tensor> from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) return absl::InvalidArgumentError("from_dlpack: the DLManagedTensor is null.");
  const std::shared_ptr<DLManagedTensor> owner(managed, [](DLManagedTensor* dropped) {
    if (dropped->deleter != nullptr) dropped->deleter(dropped);
  });
  absl::StatusOr<Tensor> tensor = view_of(managed->dl_tensor, owner);
  return tensor.ok() ? tensor : internal::with_context(tensor.status(), "from_dlpack");
}

absl::StatusOr<DLManagedTensor*> to_dlpack(const Tensor& tensor) {
  if (internal::TensorAccess::state(tensor) == nullptr) return internal::empty_handle_error("Tensor");
  if (tensor.device().is_meta()) {
    return absl::FailedPreconditionError(absl::StrCat("to_dlpack: ", to_string(tensor), " has no storage to share."));
  }
  const auto* const type = std::find_if(std::begin(kTypeCodes), std::end(kTypeCodes),
                                        [&](const auto& entry) { return entry.first == tensor.dtype(); });
  auto* const kept = new Export;
  kept->tensor = tensor;
  kept->shape = tensor.shape();
  kept->strides = tensor.strides();
  kept->managed.dl_tensor = {.data = tensor.numel() == 0 ? nullptr : tensor.data(),
                             .device = {tensor.device().is_cuda() ? kDLCUDA : kDLCPU, tensor.device().index()},
                             .ndim = static_cast<int>(kept->shape.size()),
                             .dtype = {type->second, static_cast<uint8_t>(size_of(tensor.dtype()) * 8), 1},
                             .shape = kept->shape.data(),
                             .strides = kept->strides.data(),
                             .byte_offset = 0};
  kept->managed.manager_ctx = kept;
  kept->managed.deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); };
  return &kept->managed;
}

}  // namespace meshcomm
