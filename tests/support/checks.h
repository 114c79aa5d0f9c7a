// Checks that work inside a rank's process, where Catch2's own cannot report, and outside one too.
// A failure throws, which ends the rank or the test case.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#define EXPECT(...) ::meshcomm::test::expect(static_cast<bool>(__VA_ARGS__), MESHCOMM_SITE(#__VA_ARGS__))
#define EXPECT_EQ(actual, ...) ::meshcomm::test::expect_equal((actual), (__VA_ARGS__), MESHCOMM_SITE(#actual))
#define EXPECT_OK(...) \
  ::meshcomm::test::expect_ok(::meshcomm::test::status_of(__VA_ARGS__), MESHCOMM_SITE(#__VA_ARGS__))
// EXPECT_ERROR(call, kInvalidArgument, "part of the message", "another part")
#define EXPECT_ERROR(result, code, ...)                                                                        \
  ::meshcomm::test::expect_error(::meshcomm::test::status_of(result), ::absl::StatusCode::code, {__VA_ARGS__}, \
                                 MESHCOMM_SITE(#result))
// The value of an absl::StatusOr that must be OK.
#define VALUE(...) ::meshcomm::test::value_of((__VA_ARGS__), MESHCOMM_SITE(#__VA_ARGS__))

#define MESHCOMM_SITE(text) (::meshcomm::test::Site{__FILE__, __LINE__, text})

namespace meshcomm::test {

struct Site {
  const char* file;
  int line;
  const char* text;
};

// While it lives, failures on this thread also show `text`.
class Context {
 public:
  explicit Context(std::string text);
  Context(const Context&) = delete;
  ~Context();
};

[[noreturn]] void fail(const Site& site, const std::string& detail);
void expect(bool condition, const Site& site);
void expect_ok(const absl::Status& status, const Site& site);
void expect_error(const absl::Status& status, absl::StatusCode code, std::initializer_list<std::string_view> parts,
                  const Site& site);

inline absl::Status status_of(const absl::Status& status) { return status; }
template <typename T>
absl::Status status_of(const absl::StatusOr<T>& result) {
  return result.status();
}

template <typename T>
T value_of(absl::StatusOr<T> result, const Site& site) {
  expect_ok(result.status(), site);
  return *std::move(result);
}

template <typename T>
void print(std::ostream& out, const T& value) {
  if constexpr (std::is_integral_v<T>) {
    out << +value;
  } else if constexpr (requires { out << value; }) {
    out << value;
  } else if constexpr (requires { value.begin(); }) {
    int shown = 0;
    for (const auto& element : value) {
      print(out << (shown == 0 ? "{" : ", "), element);
      if (++shown == 40) break;
    }
    out << (shown == 0 ? "{}" : shown == 40 ? ", ...}" : "}");
  } else {
    out << "(unprintable)";
  }
}

template <typename T>
void expect_equal(const T& actual, const std::type_identity_t<T>& expected, const Site& site) {
  if (actual == expected) return;
  std::ostringstream detail;
  print(detail << "is ", actual);
  print(detail << "\n  not ", expected);
  fail(site, detail.str());
}

}  // namespace meshcomm::test
