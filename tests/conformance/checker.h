#pragma once

#include <string>

#include "vectors.h"

namespace meshcomm::conformance {

// Runs vectors on a world that has at least as many ranks as each of them asks for.
class Checker {
 public:
  explicit Checker(World world) : world_(std::move(world)) {}

  // Collective over the world. A line for each thing, on any rank, that is not as expected. After an error, which is a
  // call that failed, other ranks may still be waiting.
  absl::StatusOr<std::string> differences(const Vector& vector);

 private:
  absl::Status check(const MeshVector& expected);
  absl::Status check(const TensorVector& expected);
  absl::Status check_group(const std::string& what, const ProcessGroup& group, const PerRank<Ints>& expected);
  absl::Status check_tensor(const std::string& what, const Tensor& actual, DType dtype, const Local& expected);
  absl::StatusOr<DTensor> first_tensor(const TensorVector& expected) const;
  void compare(const std::string& what, const std::string& actual, const std::string& expected);

  World world_;
  DeviceMesh mesh_;  // Kept while one vector after another asks for the same.
  std::string differences_;
  int64_t bytes_received_ = 0;
};

}  // namespace meshcomm::conformance
