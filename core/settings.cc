#include "meshcomm/core/settings.h"

#include <cstdlib>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

template <typename Value, typename Field>
absl::Status read_keyword(const char* name, std::initializer_list<std::pair<const char*, Value>> keywords,
                          Field& field) {
  const std::optional<std::string> text = read_variable(name);
  if (!text) return absl::OkStatus();
  for (const auto& [keyword, value] : keywords) {
    if (absl::EqualsIgnoreCase(*text, keyword)) {
      field = value;
      return absl::OkStatus();
    }
  }
  const auto append_keyword = [](std::string* out, const auto& entry) { out->append(entry.first); };
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is \"", *text, "\". Use one of: ", absl::StrJoin(keywords, ", ", append_keyword), "."));
}

absl::Status read_duration(const char* name, absl::Duration& field) {
  const std::optional<std::string> text = read_variable(name);
  if (!text) return absl::OkStatus();
  std::string compact = absl::StrReplaceAll(absl::AsciiStrToLower(*text), {{" ", ""}, {"min", "m"}, {"sec", "s"}});
  if (absl::ascii_isdigit(compact.back())) compact += "s";
  if (absl::ParseDuration(compact, &field) && field > absl::ZeroDuration()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is \"", *text, "\". Give a time above zero, such as 500ms, 30s or 10m."));
}

}  // namespace

std::optional<std::string> read_variable(const char* name) {
  const char* const value = std::getenv(name);
  std::string text(absl::StripAsciiWhitespace(value == nullptr ? "" : value));
  if (text.empty()) return std::nullopt;
  return text;
}

std::optional<std::string> nccl_library_setting() { return read_variable("MESHCOMM_NCCL_LIBRARY"); }

absl::StatusOr<Settings> Settings::from_env() {
  Settings settings;
  MESHCOMM_RETURN_IF_ERROR(read_keyword<DeviceKind>(
      "MESHCOMM_DEVICE", {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}}, settings.device));
  MESHCOMM_RETURN_IF_ERROR(read_duration("MESHCOMM_TIMEOUT", settings.timeout));
  MESHCOMM_RETURN_IF_ERROR(
      read_keyword<bool>("MESHCOMM_CHECK", {{"default", false}, {"strict", true}}, settings.strict_checks));
  MESHCOMM_RETURN_IF_ERROR(read_keyword<LogLevel>("MESHCOMM_LOG",
                                                  {{"debug", LogLevel::debug},
                                                   {"info", LogLevel::info},
                                                   {"warn", LogLevel::warning},
                                                   {"warning", LogLevel::warning},
                                                   {"error", LogLevel::error},
                                                   {"off", LogLevel::off}},
                                                  settings.log.level));
  settings.trace_directory = read_variable("MESHCOMM_TRACE").value_or("");
  settings.host_id = read_variable("MESHCOMM_HOST_ID").value_or("");
  settings.token = read_variable("MESHCOMM_TOKEN").value_or("");
  settings.interfaces = read_variable("MESHCOMM_SOCKET_IFNAME").value_or("");
  return settings;
}

}  // namespace meshcomm::internal
