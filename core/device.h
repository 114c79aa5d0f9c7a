#pragma once

#include <compare>
#include <cstddef>
#include <functional>
#include <iosfwd>
#include <string>
#include <utility>

namespace meshcomm {

class Device {
 public:
  static constexpr Device cpu() { return {Kind::cpu, 0}; }
  static constexpr Device cuda(int index) { return {Kind::cuda, index}; }
  static constexpr Device meta() { return {Kind::meta, 0}; }  // A shape and a dtype, with no storage.

  constexpr bool is_cpu() const { return kind_ == Kind::cpu; }
  constexpr bool is_cuda() const { return kind_ == Kind::cuda; }
  constexpr bool is_meta() const { return kind_ == Kind::meta; }
  constexpr int index() const { return index_; }  // 0 unless is_cuda().

  friend constexpr auto operator<=>(Device, Device) = default;
  template <typename H>
  friend H AbslHashValue(H state, Device device) {
    return H::combine(std::move(state), device.kind_, device.index_);
  }

 private:
  enum class Kind { cpu, cuda, meta };
  constexpr Device(Kind kind, int index) : kind_(kind), index_(index) {}

  Kind kind_;
  int index_;
};

std::string to_string(Device device);  // "cpu", "cuda:1", "meta"
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace meshcomm

template <>
struct std::hash<meshcomm::Device> {
  size_t operator()(meshcomm::Device device) const { return device.is_cuda() ? device.index() + 2 : device.is_meta(); }
};
