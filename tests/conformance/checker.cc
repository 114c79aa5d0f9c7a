#include "checker.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "meshcomm/collectives/group_access.h"

namespace meshcomm::conformance {
namespace {

std::string text_of(const Ints& values) { return absl::StrCat("[", absl::StrJoin(values, ","), "]"); }

std::string text_of(absl::Span<const GlobalRank> ranks) {
  Ints values;
  for (const GlobalRank rank : ranks) values.push_back(rank.value());
  return text_of(values);
}

std::string text_of(DType dtype, const Local& local) {
  // Adding 0 turns -0 into 0, which it equals.
  const auto exactly = [](std::string* out, double value) { absl::StrAppendFormat(out, "%.17g", value + 0.0); };
  return absl::StrCat(to_string(dtype), to_string(local.shape), " {", absl::StrJoin(local.values, ",", exactly), "}");
}

absl::StatusOr<Tensor> tensor_of(const Local& local, DType dtype, Device device) {
  const Values& values = local.values;
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor tensor,
                            dtype == DType::float64
                                ? Tensor::from_vector(values, local.shape)
                                : Tensor::from_vector(std::vector<int64_t>(values.begin(), values.end()), local.shape));
  return tensor.to(device);
}

absl::StatusOr<Values> values_of(const Tensor& tensor) {
  if (tensor.dtype() == DType::float64) return tensor.to_vector<double>();
  if (tensor.dtype() != DType::int64) return Values();  // The dtype is the difference.
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<int64_t> values, tensor.to_vector<int64_t>());
  return Values(values.begin(), values.end());
}

}  // namespace

absl::StatusOr<std::string> Checker::differences(const Vector& vector) {
  differences_.clear();
  bytes_received_ = 0;
  if (mesh_.grid() != vector.grid) {
    const RankGrid& grid = vector.grid;
    MESHCOMM_ASSIGN_OR_RETURN(mesh_, DeviceMesh::create(world_, {grid.dims().begin(), grid.dims().end()},
                                                        {grid.ranks().begin(), grid.ranks().end()}));
  }
  if (vector.grid.coordinate(world_.rank())) {
    MESHCOMM_RETURN_IF_ERROR(std::visit([&](const auto& expected) { return check(expected); }, vector.expected));
  }

  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> reports,
                            world_.group().all_gather_bytes(absl::StrCat(bytes_received_, " ", differences_)));
  std::string all;
  int64_t received = 0;
  for (const std::string& report : reports) {
    size_t digits = 0;
    received += std::stoll(report, &digits);
    all += report.substr(digits + 1);
  }
  const auto* const tensor = std::get_if<TensorVector>(&vector.expected);
  if (tensor != nullptr && tensor->minimal_bytes.value_or(received) != received) {
    absl::StrAppend(&all, "  bytes received: expected ", *tensor->minimal_bytes, ", got ", received, "\n");
  }
  return all;
}

void Checker::compare(const std::string& what, const std::string& actual, const std::string& expected) {
  if (actual == expected) return;
  absl::StrAppend(&differences_, "  rank ", world_.rank().value(), ", ", what, ": expected ", expected, ", got ",
                  actual, "\n");
}

// The group must both list its members and connect them, in that order.
absl::Status Checker::check_group(const std::string& what, const ProcessGroup& group, const PerRank<Ints>& expected) {
  const int rank = world_.rank().value();
  compare(what, text_of(group.members()), text_of(*expected[rank]));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor mine,
                            tensor_of({{1}, {static_cast<double>(rank)}}, DType::int64, world_.device()));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor all, world_.empty({group.size()}, DType::int64));
  MESHCOMM_RETURN_IF_ERROR(group.all_gather(mine, all));
  MESHCOMM_ASSIGN_OR_RETURN(const Values gathered, values_of(all));
  compare("ranks gathered over " + what, text_of(Ints(gathered.begin(), gathered.end())), text_of(*expected[rank]));
  return absl::OkStatus();
}

absl::Status Checker::check(const MeshVector& expected) {
  const int rank = world_.rank().value();
  compare("coordinate", text_of(mesh_.coordinate().value_or(Ints())), text_of(*expected.coordinates[rank]));
  for (const auto& [dims, ranks] : expected.groups) {
    MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup group, mesh_.group(dims[0]));
    MESHCOMM_RETURN_IF_ERROR(check_group("group " + dims[0], group, ranks));
  }
  for (const auto& [dims, ranks] : expected.slices) {
    MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh slice, mesh_.slice(dims));
    compare("slice " + absl::StrJoin(dims, ","), text_of(slice.grid().ranks()), text_of(*ranks[rank]));
  }
  for (const auto& [dims, ranks] : expected.flattened) {
    const std::string name = absl::StrJoin(dims, "_") + "_flat";
    MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh flat, mesh_.flatten(dims, name));
    MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup group, flat.group(name));
    MESHCOMM_RETURN_IF_ERROR(check_group("group " + name, group, ranks));
  }
  return absl::OkStatus();
}

absl::Status Checker::check_tensor(const std::string& what, const Tensor& actual, DType dtype, const Local& expected) {
  MESHCOMM_ASSIGN_OR_RETURN(Values values, values_of(actual));
  compare(what, text_of(actual.dtype(), {actual.shape(), std::move(values)}), text_of(dtype, expected));
  return absl::OkStatus();
}

absl::StatusOr<DTensor> Checker::first_tensor(const TensorVector& expected) const {
  const Placements placements = expected.from.value_or(expected.to);
  if (!expected.inputs.empty()) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor local,
                              tensor_of(*expected.inputs[world_.rank().value()], expected.dtype, world_.device()));
    return DTensor::from_local(local, mesh_, placements, expected.shape);
  }
  const bool is_source = world_.rank() == mesh_.grid().ranks().front();
  const Local whole = {expected.shape, is_source ? expected.full : Values(expected.full.size(), -1)};
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor tensor, tensor_of(whole, expected.dtype, world_.device()));
  return DTensor::distribute(tensor, mesh_, placements);
}

absl::Status Checker::check(const TensorVector& expected) {
  const auto check_whole = [&](const char* what, const DTensor& tensor) {
    const absl::StatusOr<Tensor> whole = tensor.full_tensor();
    return whole.ok() ? check_tensor(what, *whole, expected.dtype, {expected.shape, expected.full}) : whole.status();
  };
  MESHCOMM_ASSIGN_OR_RETURN(DTensor tensor, first_tensor(expected));
  if (expected.from) {
    const DTensor source = tensor;
    // Counted where the bytes enter a backend, not taken from the plan.
    const int64_t before = internal::GroupAccess::traffic(world_).bytes_received;
    MESHCOMM_ASSIGN_OR_RETURN(tensor, source.redistribute(expected.to));
    bytes_received_ = internal::GroupAccess::traffic(world_).bytes_received - before;
    MESHCOMM_RETURN_IF_ERROR(check_whole("full_tensor of the source", source));
  }
  if (!expected.locals.empty()) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor local, tensor.to_local());
    MESHCOMM_RETURN_IF_ERROR(check_tensor("local", local, expected.dtype, *expected.locals[world_.rank().value()]));
  }
  return check_whole("full_tensor", tensor);
}

}  // namespace meshcomm::conformance
