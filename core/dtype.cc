#include "meshcomm/core/dtype.h"

#include <ostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace meshcomm {
namespace {

constexpr const char* kDTypeNames[] = {"boolean",  "int8",    "uint8",   "int16",         "uint16",      "int32",
                                       "uint32",   "int64",   "uint64",  "float8_e4m3fn", "float8_e5m2", "float16",
                                       "bfloat16", "float32", "float64", "complex64",     "complex128"};
constexpr const char* kReduceNames[] = {"sum", "product", "min", "max", "avg"};

// clang-format off
constexpr std::pair<const char*, DType> kAliases[] = {
    {"bool", DType::boolean}, {"i8", DType::int8}, {"u8", DType::uint8}, {"i16", DType::int16},
    {"u16", DType::uint16}, {"i32", DType::int32}, {"int", DType::int32}, {"u32", DType::uint32},
    {"i64", DType::int64}, {"long", DType::int64}, {"u64", DType::uint64}, {"f8e4m3", DType::float8_e4m3fn},
    {"f8_e4m3", DType::float8_e4m3fn}, {"f8e5m2", DType::float8_e5m2}, {"f8_e5m2", DType::float8_e5m2},
    {"f16", DType::float16}, {"fp16", DType::float16}, {"half", DType::float16}, {"bf16", DType::bfloat16},
    {"f32", DType::float32}, {"fp32", DType::float32}, {"float", DType::float32}, {"f64", DType::float64},
    {"fp64", DType::float64}, {"double", DType::float64}, {"c64", DType::complex64}, {"c128", DType::complex128}};
// clang-format on

}  // namespace

std::string to_string(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kDTypeNames) ? kDTypeNames[index] : absl::StrCat("DType(", static_cast<int>(dtype), ")");
}

std::string to_string(ReduceOp reduce) {
  const auto index = static_cast<size_t>(reduce);
  return index < std::size(kReduceNames) ? kReduceNames[index]
                                         : absl::StrCat("ReduceOp(", static_cast<int>(reduce), ")");
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }
std::ostream& operator<<(std::ostream& out, ReduceOp reduce) { return out << to_string(reduce); }

absl::StatusOr<DType> parse_dtype(std::string_view text) {
  const std::string typed(text);
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(typed));
  const absl::string_view name = absl::StripPrefix(lower, "torch.");
  for (size_t index = 0; index < std::size(kDTypeNames); ++index) {
    if (name == kDTypeNames[index]) return static_cast<DType>(index);
  }
  for (const auto& [alias, dtype] : kAliases) {
    if (name == alias) return dtype;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("\"", typed, "\" is not a dtype. Use one of: ", absl::StrJoin(kDTypeNames, ", "), "."));
}

}  // namespace meshcomm
