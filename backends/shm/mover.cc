#include "meshcomm/backends/shm/mover.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "meshcomm/core/prefetch.h"
#include "meshcomm/core/strands.h"

namespace meshcomm::internal::shm {

int64_t Mover::stream_sum(std::byte* to, const std::byte* first, const std::byte* second, int64_t bytes) {
  StreamedSum* const kernel = job_.op == ReduceOp::sum ? streamed_sum_kernel(job_.dtype) : nullptr;
  if (kernel == nullptr || bytes_to_next_line(to) != 0) return 0;
  const int64_t whole = bytes - bytes % kStreamedSumBlockBytes;
  static_assert(kStrandTurnBytes % kStreamedSumBlockBytes == 0);
  in_prefetched_strands(
      whole, whole, prefetches_turns(whole),
      [&](int64_t at, int64_t length) {
        for (const std::byte* const input : {first, second}) prefetch_lines(input + at, length);
      },
      [&](int64_t at, int64_t length) { kernel(to + at, first + at, second + at, length); });
  bytes_read_ += 2 * whole;
  return whole;
}

void Mover::reduce(absl::Span<const std::byte* const> inputs, absl::Span<const CopyTarget> targets, int64_t bytes) {
  if (inputs.size() == 2 && bytes < kPrefetchedBelowBytes) {
    for (const std::byte* const input : inputs) prefetch_start(input, bytes);
  }
  const bool are_cold = inputs.size() == 2 && prefetches_input(bytes);
  if (are_cold) bytes_read_cold_ += 2 * bytes;
  const int element_bits = std::countr_zero(static_cast<uint64_t>(size_of(job_.dtype)));
  const auto* const streamed = std::find_if(targets.begin(), targets.end(), std::mem_fn(&CopyTarget::streaming));
  const bool any_streams = streamed != targets.end();
  // A result that is only streamed passes through the nearest cache.
  alignas(64) std::byte passing[kLongestStrandTurnBytes];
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

  // With one target, other members may work out the same sums. To keep the same of two NaNs, all must cut them alike.
  if (!any_streams && targets.size() == 1) return reduce_stretch(0, bytes);
  // Streams need whole lines, and other stores are slower across two.
  const std::byte* const aligned = any_streams ? streamed->data : targets.front().data;
  int64_t done = std::min(bytes, bytes_to_next_line(aligned)) >> element_bits << element_bits;
  if (done > 0) reduce_stretch(0, done);
  if (!any_streams) return reduce_stretch(done, bytes - done);
  if (inputs.size() == 2 && targets.size() == 1) {
    done += stream_sum(streamed->data + done, inputs[0] + done, inputs[1] + done, bytes - done);
  }
  const auto prefetch = [&](int64_t at, int64_t length) {
    for (const std::byte* const input : inputs) prefetch_lines(input + done + at, length);
  };
  const bool prefetches = inputs.size() == 2 && prefetches_turns(bytes);
  in_prefetched_strands<sizeof(passing)>(
      bytes - done, sizeof(passing), prefetches, prefetch, [&](int64_t at, int64_t length) {
        // A stretch is too short for its kernel to look so far ahead.
        if (are_cold) prefetch_ahead(TwoInputs{inputs[0], inputs[1]}, bytes, done + at, length, true);
        reduce_stretch(done + at, length);
      });
  fence_streams();
}

}  // namespace meshcomm::internal::shm
