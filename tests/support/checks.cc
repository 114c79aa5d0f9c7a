#include "tests/support/checks.h"

#include <stdexcept>
#include <vector>

#include "absl/strings/str_cat.h"

namespace meshcomm::test {
namespace {
thread_local std::vector<std::string> contexts;
}

Context::Context(std::string text) { contexts.push_back(std::move(text)); }
Context::~Context() { contexts.pop_back(); }

void fail(const Site& site, const std::string& detail) {
  std::string message = absl::StrCat(site.file, ":", site.line, ": ", site.text, "\n  ", detail);
  for (const std::string& context : contexts) absl::StrAppend(&message, "\n  with ", context);
  throw std::runtime_error(message);
}

void expect(bool condition, const Site& site) {
  if (!condition) fail(site, "is false");
}

void expect_ok(const absl::Status& status, const Site& site) {
  if (!status.ok()) fail(site, "gave " + status.ToString());
}

void expect_error(const absl::Status& status, absl::StatusCode code, std::initializer_list<std::string_view> parts,
                  const Site& site) {
  const std::string text = status.ToString();
  if (status.code() != code) fail(site, absl::StrCat("gave ", text, "\n  not ", absl::StatusCodeToString(code)));
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos) {
      fail(site, absl::StrCat("gave ", text, "\n  which lacks \"", std::string(part), "\""));
    }
  }
}

}  // namespace meshcomm::test
