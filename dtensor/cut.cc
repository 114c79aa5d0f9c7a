#include "meshcomm/dtensor/cut.h"

#include <algorithm>
#include <numeric>

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {

Cut::Cut(int mesh_dim, int parts, Shard shard) : mesh_dim_(mesh_dim), parts_(parts), shard_(std::move(shard)) {
  ends_ = shard_.sizes.empty() ? shard_.segments : shard_.sizes;
  std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
}

bool Cut::divides_like(const Cut& other) const {
  return mesh_dim_ == other.mesh_dim_ && shard_.sizes == other.shard_.sizes && shard_.block == other.shard_.block &&
         shard_.segments == other.shard_.segments;
}

int64_t Cut::chunk_length(int64_t length) const {
  if (shard_.block >= length) return length;
  return ceil_div(ceil_div(length, shard_.block), parts_) * shard_.block;
}

Runs Cut::runs(int64_t length, int part) const {
  Runs runs;
  if (!shard_.sizes.empty()) {
    append(runs, {ends_[part] - shard_.sizes[part], shard_.sizes[part], 0});
    return runs;
  }
  int64_t start = 0;
  int64_t local_offset = 0;
  for (const int64_t segment : shard_.segments.empty() ? Dims(&length, 1) : Dims(shard_.segments)) {
    const int64_t chunk = chunk_length(segment);
    if (chunk > 0 && part < ceil_div(segment, chunk)) {
      const int64_t held = std::min(chunk, segment - part * chunk);
      append(runs, {start + part * chunk, held, local_offset});
      local_offset += held;
    }
    start += segment;
  }
  return runs;
}

void Cut::find_parts(int64_t length, int64_t begin, int64_t end, absl::FunctionRef<void(int)> visit) const {
  const Dims ends = ends_.empty() ? Dims(&length, 1) : Dims(ends_);
  for (const int64_t* stop = ends.begin(); begin < end; begin = *stop) {
    stop = std::upper_bound(stop, ends.end(), begin);
    if (!shard_.sizes.empty()) {
      visit(static_cast<int>(stop - ends.begin()));
      continue;
    }
    const int64_t start = stop == ends.begin() ? 0 : stop[-1];
    const int64_t chunk = chunk_length(*stop - start);
    const int64_t last = (std::min(end, *stop) - 1 - start) / chunk;
    for (int64_t part = (begin - start) / chunk; part <= last; ++part) visit(static_cast<int>(part));
  }
}

void append(Runs& runs, Run run) {
  if (run.length == 0) return;
  if (!runs.empty() && runs.back().end() == run.offset &&
      runs.back().local_offset + runs.back().length == run.local_offset) {
    runs.back().length += run.length;
  } else {
    runs.push_back(run);
  }
}

}  // namespace meshcomm::internal
