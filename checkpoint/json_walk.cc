#include "meshcomm/checkpoint/json_walk.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"

namespace meshcomm::internal {
namespace {

using Json = nlohmann::json;
using Kind = JsonValue::Kind;
using Visitor = absl::FunctionRef<Fault(JsonPath, const JsonValue&)>;

constexpr size_t kMaxDepth = 128;

// `position` counts from 1. An index has many lines, and people edit it.
std::string syntax_fault(const char* subject, std::string_view text, size_t position) {
  const std::string_view before = text.substr(0, position - 1);
  const auto line = 1 + std::count(before.begin(), before.end(), '\n');
  return absl::StrCat(subject, " is not valid UTF-8 JSON, at byte ", position,
                      line > 1 ? absl::StrCat(", on line ", line) : "");
}

class Walker final : public nlohmann::json_sax<Json> {
 public:
  Walker(std::string_view text, const char* subject, Visitor visit) : text_(text), subject_(subject), visit_(visit) {}
  const Fault& fault() const { return fault_; }

  bool null() override { return show({Kind::null}); }
  bool boolean(bool) override { return show({Kind::other}); }
  bool number_integer(int64_t) override { return show({Kind::other}); }  // Only called for a negative one.
  bool number_unsigned(uint64_t value) override {
    const bool fits = value <= std::numeric_limits<int64_t>::max();
    return show({fits ? Kind::count : Kind::other, {}, static_cast<int64_t>(value)});
  }
  bool number_float(double, const std::string&) override { return show({Kind::other}); }
  bool string(std::string& text) override { return show({Kind::text, text}); }
  bool binary(binary_t&) override { return show({Kind::other}); }
  bool start_object(size_t) override { return enter(Kind::object); }
  bool start_array(size_t) override { return enter(Kind::array); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& key) override {
    path_.back() = key;
    return true;
  }
  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    fault_ = syntax_fault(subject_, text_, position);
    return false;
  }

 private:
  bool show(const JsonValue& value) {
    fault_ = visit_(path_, value);
    return !fault_;
  }
  bool enter(Kind kind) {
    if (!show({kind})) return false;
    path_.emplace_back();
    if (path_.size() > kMaxDepth) fault_ = absl::StrCat(subject_, " is nested more than ", kMaxDepth, " deep");
    return !fault_;
  }
  bool leave() {
    path_.pop_back();
    return true;
  }

  std::string_view text_;
  const char* subject_;
  Visitor visit_;
  std::vector<std::string> path_;
  Fault fault_;
};

}  // namespace

Fault walk_json(std::string_view text, const char* subject, Visitor visit) {
  // The parser would take a NUL for the end of the text.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) return syntax_fault(subject, text, nul + 1);
  Walker walker(text, subject, visit);
  Json::sax_parse(text.begin(), text.end(), &walker);
  return walker.fault();
}

}  // namespace meshcomm::internal
