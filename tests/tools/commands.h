// Running the `meshcomm` command in tests.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

namespace meshcomm::test {

using Words = std::vector<std::string>;

inline Outcome meshcomm(Words arguments, const Words& environment = {}) {
  arguments.insert(arguments.begin(), MESHCOMM_COMMAND);
  return run_program(arguments, environment);
}

inline Outcome run_script(int size, const std::string& script, const Words& environment = {}) {
  return meshcomm({"run", "-n", std::to_string(size), "sh", "-c", script}, environment);
}

inline Words sorted_lines(const std::string& text) {
  Words lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  std::sort(lines.begin(), lines.end());
  return lines;
}

inline void check_outcome(const Outcome& outcome, int exit_code, const Words& parts) {
  INFO(outcome.output);
  CHECK(outcome.signal == 0);
  CHECK(outcome.exit_code == exit_code);
  for (const std::string& part : parts) CHECK(absl::StrContains(outcome.output, part));
}

// A folder, which scripts know as $SCRATCH.
class Scratch {
 public:
  Scratch() { EXPECT(mkdtemp(path_.data()) != nullptr); }
  ~Scratch() { std::filesystem::remove_all(path_); }
  std::string file(const std::string& name) const { return path_ + "/" + name; }
  std::string variable() const { return "SCRATCH=" + path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "meshcomm-XXXXXX";
};

}  // namespace meshcomm::test
