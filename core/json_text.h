#pragma once

#include <string>

namespace meshcomm::internal {

// As JSON, with its quotes. Bytes that are not UTF-8 are replaced.
std::string json_string(const std::string& text);
bool is_utf8(const std::string& text);

}  // namespace meshcomm::internal
