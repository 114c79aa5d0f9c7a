#pragma once

#include <algorithm>
#include <array>

#include "meshcomm/backends/shm/endpoint.h"

namespace meshcomm::internal::shm {

// Buffers that two members pass back and forth, so that whoever has read one is the next to write it. Its lines are
// then in the writer's cache already, and every trip that they make carries data. A slot's lines also travel back
// empty.
//
// Each pair of members has two trays of each number, and each of the two holds one. A member writes only a tray that it
// holds. It gives the tray up by publishing a step, and comes to hold one by awaiting the step that gave it up. So a
// member that made a different call can spoil nothing that another will read.
class Trays {
 public:
  explicit Trays(const Endpoint& endpoint)
      : endpoint_(endpoint), bytes_(kSlotBytes / std::max(endpoint.size() - 1, 1) / kLine * kLine) {}

  int64_t bytes() const { return bytes_; }

  // Between calls, the one that this member holds and the one that `peer` does.
  std::byte* own(int number, int peer) const { return tray(number, endpoint_.rank(), peer); }
  std::byte* theirs(int number, int peer) const { return tray(number, peer, endpoint_.rank()); }

  // Once this member has given up its trays of this number and awaited all its peers'.
  void note_traded(int number) { is_away_[number] = !is_away_[number]; }

 private:
  std::byte* tray(int number, int holder, int other) const {
    if (is_away_[number]) std::swap(holder, other);
    return endpoint_.port(holder).trays[number] + bytes_ * place_of(other, holder);
  }

  const Endpoint& endpoint_;
  const int64_t bytes_;
  std::array<bool, kTrays> is_away_ = {};  // From the port of its first holder.
};

}  // namespace meshcomm::internal::shm
