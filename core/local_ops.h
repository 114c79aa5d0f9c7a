// What one rank does to its own memory, on either kind of device. On the CPU the work is done when a call returns;
// on a GPU it is queued on `stream`. Arguments arrive already checked.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "meshcomm/core/box_copy.h"
#include "meshcomm/core/reduction.h"

namespace meshcomm::internal {

// Null for Device::meta(). On a GPU, memory that is allocated for a stream is valid in that stream's order, and may be
// dropped while that stream still uses it. Any other use needs keep_until_done().
absl::StatusOr<std::shared_ptr<void>> allocate(int64_t bytes, Device device, std::optional<Stream> stream = {});
absl::StatusOr<Tensor> empty_for_stream(Dims shape, DType dtype, Device device, Stream stream);

// Keeps the storage of the CUDA tensors among these, which are of one device, until `stream` has done all that is now
// on it; or, under capture, for as long as the graph lives.
absl::Status keep_until_done(absl::Span<const Tensor> tensors, Stream stream);

// The copies are independent of each other.
absl::Status copy_boxes(absl::Span<const BoxCopy> copies, Device device, Stream stream);

absl::Status reduce_buffers(const Reduction& reduction, Device device, Stream stream);

// Writes `element`, which is host memory of one dtype's size, `count` times.
absl::Status fill_buffer(std::byte* to, absl::Span<const std::byte> element, int64_t count, Device device,
                         Stream stream);

absl::Status cast_buffer(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count,
                         Device device, Stream stream);

}  // namespace meshcomm::internal
