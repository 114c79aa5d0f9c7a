#include "meshcomm/core/json_text.h"

#include <nlohmann/json.hpp>

namespace meshcomm::internal {

using Json = nlohmann::json;

std::string json_string(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_utf8(const std::string& text) {
  try {
    return !Json(text).dump().empty();
  } catch (const Json::type_error&) {
    return false;
  }
}

}  // namespace meshcomm::internal
