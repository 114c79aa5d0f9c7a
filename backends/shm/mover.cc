#include "meshcomm/backends/shm/mover.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "meshcomm/core/strands.h"

namespace meshcomm::internal::shm {

void Mover::reduce(absl::Span<const std::byte* const> inputs, absl::Span<const CopyTarget> targets, int64_t bytes) {
  const int element_bits = std::countr_zero(static_cast<uint64_t>(size_of(job_.dtype)));
  const auto* const streamed = std::find_if(targets.begin(), targets.end(), std::mem_fn(&CopyTarget::streaming));
  const bool any_streams = streamed != targets.end();
  // A result that is only streamed passes through the nearest cache.
  alignas(64) std::byte passing[kStrandTurnBytes];
  const auto reduce_stretch = [&](int64_t at, int64_t length) {
    for (size_t input = 0; input < inputs.size(); ++input) inputs_[input] = inputs[input] + at;
    size_t stored = 0;
    for (const auto [to, streaming] : targets) {
      if (!streaming) outputs_[stored++] = to + at;
    }
    if (stored == 0) outputs_[stored++] = passing;
    reduce_few({inputs_.data(), inputs.size()}, {outputs_.data(), stored}, length >> element_bits);
    for (const auto [to, streaming] : targets) {
      if (streaming) stream_unfenced(to + at, outputs_[0], length);
    }
  };

  if (!any_streams) return reduce_stretch(0, bytes);
  const int64_t head = std::min(bytes, bytes_to_next_line(streamed->data)) >> element_bits << element_bits;
  reduce_stretch(0, head);
  in_strands(bytes - head, sizeof(passing), [&](int64_t at, int64_t length) { reduce_stretch(head + at, length); });
  fence_streams();
}

}  // namespace meshcomm::internal::shm
