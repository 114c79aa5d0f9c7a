#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "meshcomm/checkpoint/host_stage.h"
#include "meshcomm/checkpoint/input_file.h"
#include "meshcomm/core/box_copy.h"
#include "meshcomm/core/tensor.h"

namespace meshcomm::internal {

// A strided view of a file's bytes. Its shape is that of the tensor it is read into.
struct FileView {
  int64_t begin;
  Shape strides;  // In elements, and falling as they do in a box of a row-major array.
  DType dtype;
};

// Reads views of files into tensors of any strides, device and size, with under 9 MiB of scratch for each device.
class BoxReader {
 public:
  explicit BoxReader(Stream stream) : stream_(stream) {}

  // Converts when the dtypes differ, which they may only if both are floating-point.
  absl::Status read(const ByteSource& file, const FileView& from, const Tensor& to);

 private:
  using Axes = absl::Span<const BoxCopy::Axis>;

  absl::Status read_in_parts(const ByteSource& file, FileView from, const Tensor& to);
  absl::Status read_staged(const ByteSource& file, const FileView& from, const Tensor& to);
  absl::Status read_runs(const ByteSource& file, int64_t from, std::byte* to, int64_t run_bytes, Axes axes);
  absl::Status read_through_window(const ByteSource& file, int64_t from, std::byte* to, int64_t run_bytes, Axes axes);

  Stream stream_;
  std::shared_ptr<void> window_;  // Allocated when it is first needed.
  HostStage stage_, cast_stage_;
};

}  // namespace meshcomm::internal
