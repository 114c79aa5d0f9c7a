// Conformance vectors, as docs/conformance.md describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "meshcomm/meshcomm.h"

namespace meshcomm::conformance {

// By global rank. Nothing is required of a rank that has no entry.
template <typename T>
using PerRank = std::vector<std::optional<T>>;
using Ints = std::vector<int>;
using Values = std::vector<double>;  // Row-major. Exact for the integers that a vector may hold.

struct Local {
  Shape shape;
  Values values;
};

struct MeshVector {
  struct Members {
    std::vector<std::string> dims;
    PerRank<Ints> ranks;
  };
  PerRank<Ints> coordinates;
  std::vector<Members> groups, slices, flattened;
};

struct TensorVector {
  Shape shape;
  DType dtype = DType::int64;
  std::optional<Placements> from;  // None for `distribute`.
  Placements to;
  PerRank<Local> inputs, locals;  // Each is empty when the vector does not give it.
  Values full;
  std::optional<int64_t> minimal_bytes;
};

struct Vector {
  std::string id;
  std::string line;  // As it stood in the file.
  int world = 0;
  RankGrid grid;
  std::variant<MeshVector, TensorVector> expected;
};

// An error names the file and the line.
absl::StatusOr<std::vector<Vector>> read_vectors(const std::vector<std::string>& paths);

}  // namespace meshcomm::conformance
