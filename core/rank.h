#pragma once

#include <compare>
#include <cstddef>
#include <functional>
#include <iosfwd>
#include <string>
#include <utility>
#include <variant>

namespace meshcomm {

// A position in the world. There is no conversion from int, to int, or between the two kinds of rank.
class GlobalRank {
 public:
  constexpr explicit GlobalRank(int value) : value_(value) {}
  constexpr int value() const { return value_; }
  friend constexpr auto operator<=>(GlobalRank, GlobalRank) = default;
  template <typename H>
  friend H AbslHashValue(H state, GlobalRank rank) {
    return H::combine(std::move(state), rank.value_);
  }

 private:
  int value_;
};

// A position in the member list of one group or mesh.
class GroupRank {
 public:
  constexpr explicit GroupRank(int value) : value_(value) {}
  constexpr int value() const { return value_; }
  friend constexpr auto operator<=>(GroupRank, GroupRank) = default;
  template <typename H>
  friend H AbslHashValue(H state, GroupRank rank) {
    return H::combine(std::move(state), rank.value_);
  }

 private:
  int value_;
};

// A root or peer, named either way. The group that receives it translates and checks it.
using Rank = std::variant<GlobalRank, GroupRank>;

std::string to_string(Rank rank);  // "GlobalRank(4)"
std::ostream& operator<<(std::ostream& out, Rank rank);

}  // namespace meshcomm

template <>
struct std::hash<meshcomm::GlobalRank> {
  size_t operator()(meshcomm::GlobalRank rank) const { return rank.value(); }
};
template <>
struct std::hash<meshcomm::GroupRank> {
  size_t operator()(meshcomm::GroupRank rank) const { return rank.value(); }
};
