#include "vectors.h"

#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "meshcomm/tools/job.h"

namespace meshcomm::conformance {
namespace {

using Json = nlohmann::json;

// Like the JSON library's accessors, the functions here throw on a bad vector.
void require(bool condition, const std::string& fault) {
  if (!condition) throw std::invalid_argument(fault);
}

template <typename T>
T value_of(absl::StatusOr<T> result) {
  require(result.ok(), std::string(result.status().message()));
  return *std::move(result);
}

int64_t integer_of(const Json& json, int64_t limit) {
  const auto value = json.get<double>();
  if (std::trunc(value) != value || std::abs(value) > static_cast<double>(limit)) {
    throw std::invalid_argument(absl::StrCat(json.dump(), " is not a whole number of at most ", limit));
  }
  return static_cast<int64_t>(value);
}

template <typename List>
List list_of(const Json& json, int64_t limit) {
  require(json.is_array(), absl::StrCat("expected a list, not a ", json.type_name()));
  List list;
  for (const Json& element : json) list.push_back(integer_of(element, limit));
  return list;
}

constexpr int64_t kMaxElements = 1 << 24;

Ints ints_of(const Json& json) { return list_of<Ints>(json, internal::kMaxJobSize); }
Shape shape_of(const Json& json) { return list_of<Shape>(json, kMaxElements); }

int64_t numel_of(const Shape& shape) {
  const int64_t numel = value_of(Tensor::empty(shape, DType::int64, Device::meta())).numel();
  require(numel <= kMaxElements, absl::StrCat("shape ", to_string(shape), " has over ", kMaxElements, " elements"));
  return numel;
}

Values values_of(const Json& json, const Shape& shape) {
  auto values = list_of<Values>(json, int64_t{1} << 52);
  require(std::ssize(values) == numel_of(shape), absl::StrCat(values.size(), " values do not fill ", to_string(shape)));
  return values;
}

Local local_of(const Json& json) {
  const Shape shape = shape_of(json.at("shape"));
  return {shape, values_of(json.at("values"), shape)};
}

template <typename T>
PerRank<T> per_rank(const Json& json, const Vector& vector, T (*parse)(const Json&)) {
  require(json.is_array() && std::ssize(json) == vector.world, "a per-rank list does not have one entry for each rank");
  PerRank<T> list(vector.world);
  for (const GlobalRank rank : vector.grid.ranks()) {
    require(!json[rank.value()].is_null(), absl::StrCat("rank ", rank.value(), " is in the mesh, but has null"));
    list[rank.value()] = parse(json[rank.value()]);
  }
  return list;
}

RankGrid grid_of(const Json& mesh, int world) {
  const std::vector<std::string> names = mesh.at("names");
  const Ints sizes = ints_of(mesh.at("sizes"));
  require(names.size() == sizes.size(), "the mesh does not have one size for each name");
  std::vector<MeshDim> dims;
  dims.reserve(names.size());
  for (size_t dim = 0; dim < names.size(); ++dim) dims.push_back({names[dim], sizes[dim]});
  const Ints ranks = ints_of(mesh.at("ranks"));
  RankGrid grid = value_of(RankGrid::create(dims, {ranks.begin(), ranks.end()}));
  for (const GlobalRank rank : grid.ranks()) {
    require(rank.value() < world, absl::StrCat("the mesh's rank ", rank.value(), " is not in a world of ", world));
  }
  return grid;
}

MeshVector mesh_vector_of(const Json& json, const Vector& vector) {
  MeshVector mesh{per_rank(json.at("coordinates"), vector, ints_of)};
  for (const auto& [name, ranks] : json.at("groups").items()) {
    mesh.groups.push_back({{name}, per_rank(ranks, vector, ints_of)});
  }
  for (const Json& slice : json.at("slices")) {
    mesh.slices.push_back({slice.at("dims"), per_rank(slice.at("ranks"), vector, ints_of)});
  }
  for (const Json& merged : json.at("flatten")) {
    mesh.flattened.push_back({merged.at("dims"), per_rank(merged.at("groups"), vector, ints_of)});
  }
  return mesh;
}

TensorVector tensor_vector_of(const Json& json, const Vector& vector) {
  const auto placements_at = [&](const char* key) {
    return value_of(parse_placements(json.at(key).get<std::string>()));
  };
  TensorVector tensor{shape_of(json.at("shape")), value_of(parse_dtype(json.value("dtype", "int64")))};
  require(tensor.dtype == DType::int64 || tensor.dtype == DType::float64, "the dtype is neither int64 nor float64");
  if (!json.contains("placements")) tensor.from = placements_at("from");
  tensor.to = placements_at(tensor.from ? "to" : "placements");
  if (json.contains("inputs")) tensor.inputs = per_rank(json["inputs"], vector, local_of);
  if (json.contains("locals")) tensor.locals = per_rank(json["locals"], vector, local_of);
  if (json.contains("minimal_bytes")) tensor.minimal_bytes = integer_of(json["minimal_bytes"], int64_t{1} << 52);
  if (json.contains("inputs") || json.contains("full")) {
    tensor.full = values_of(json.at("full"), tensor.shape);
  } else {
    tensor.full.resize(numel_of(tensor.shape));
    std::iota(tensor.full.begin(), tensor.full.end(), 0.0);
  }
  return tensor;
}

Vector vector_of(const std::string& line) {
  const Json json = Json::parse(line);
  Vector vector{json.at("id"), line, static_cast<int>(integer_of(json.at("world"), internal::kMaxJobSize))};
  vector.grid = grid_of(json.at("mesh"), vector.world);
  if (json.contains("coordinates")) {
    vector.expected = mesh_vector_of(json, vector);
  } else {
    vector.expected = tensor_vector_of(json, vector);
  }
  return vector;
}

}  // namespace

absl::StatusOr<std::vector<Vector>> read_vectors(const std::vector<std::string>& paths) {
  std::vector<Vector> vectors;
  for (const std::string& path : paths) {
    std::ifstream file(path);
    const size_t before = vectors.size();
    std::string line;
    for (int number = 1; std::getline(file, line); ++number) {
      if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
      try {
        vectors.push_back(vector_of(line));
      } catch (const std::exception& error) {
        return absl::InvalidArgumentError(absl::StrCat(path, ":", number, " is not a vector: ", error.what()));
      }
    }
    if (!file.eof()) return absl::NotFoundError(absl::StrCat("could not read ", path, ": ", std::strerror(errno), "."));
    if (vectors.size() == before) return absl::InvalidArgumentError(absl::StrCat(path, " holds no vectors."));
  }
  return vectors;
}

}  // namespace meshcomm::conformance
