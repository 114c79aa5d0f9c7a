// That meshcomm_conformance notices what is wrong.
#include "absl/strings/str_replace.h"
#include "tests/checkpoint/files.h"
#include "tests/support/catch.h"
#include "tests/support/processes.h"

namespace meshcomm::test {
namespace {

const std::string kStart = R"({"id":"v","world":2,"mesh":{"names":["tp"],"sizes":[2],"ranks":[1,0]},)";
const std::string kMesh = kStart + R"("coordinates":[[1],[0]],"groups":{"tp":[[1,0],[1,0]]},)" +
                          R"("slices":[{"dims":["tp"],"ranks":[[1,0], [1,0]]}],"flatten":[]})" + "\r\n\n";
const std::string kReshard = kStart + R"json("shape":[3],"from":"S(0)","to":"R","minimal_bytes":24,)json" +
                             R"("locals":[{"shape":[3],"values":[0,1,2]},{"shape":[3],"values":[0, 1, 2]}]})" + "\n";
const std::string kReduce = kStart + R"json("shape":[],"from":"P(sum)","to":"P(max)","full":[5],)json" +
                            R"("inputs":[{"shape":[],"values":[2]},{"shape":[],"values":[3]}]})" + "\n";

std::string altered(const std::string& vector, const char* from, const char* to) {
  return absl::StrReplaceAll(vector, {{from, to}});
}

Outcome run_vectors(const std::string& vectors, std::vector<std::string> command = {CONFORMANCE}) {
  const TemporaryDirectory directory;
  command.insert(command.end(), {"--device", "cpu", write_file(directory / "cases.jsonl", vectors)});
  return run_program(command);
}

void check_ends(const Outcome& outcome, int exit_code, const std::vector<std::string>& parts, const char* ending) {
  CAPTURE(outcome.output);
  CHECK(outcome.exit_code == exit_code);
  for (const std::string& part : parts) CHECK(outcome.output.find(part) != std::string::npos);
  CHECK(outcome.output.ends_with(ending));
}

TEST_CASE("each kind of wrong result is shown beside the expected one") {
  const std::string vectors = kMesh + kReshard + kReduce + altered(kMesh, "[[1],[0]]", "[[1],[7]]") +
                              altered(kMesh, "[[1,0],[1,0]]", "[[0,1],[1,0]]") + altered(kMesh, " [1,0]", "[1]") +
                              altered(kReshard, "0, 1, 2", "0,1,9") + altered(kReshard, "24", "16") +
                              altered(kReduce, "[5]", "[6]");
  check_ends(run_vectors(vectors), 1,
             {"FAILED v: [3] from S(0) to R on tp=2", "rank 1, coordinate: expected [7], got [0]",
              "rank 0, group tp: expected [0,1], got [1,0]", "rank 1, slice tp: expected [1], got [1,0]",
              "rank 1, local: expected int64[3] {0,1,9}, got int64[3] {0,1,2}", "bytes received: expected 16, got 24",
              "full_tensor: expected int64[] {6}, got int64[] {5}"},
             "\n3 passed, 6 failed\n");
}

TEST_CASE("a call that fails on one rank fails its vector, and the rest still run") {
  const std::string refused = altered(kReduce, R"([],"values":[3])", R"([1],"values":[3])");
  check_ends(run_vectors(kReshard + refused + kReshard + refused), 1, {"from_local"}, "\n2 passed, 2 failed\n");
}

TEST_CASE("vectors that need more ranks than there are do not count as passed") {
  const std::string vectors = kMesh + kReshard + R"({"id":"big","world":4,"shape":[],"placements":"R",)" +
                              R"("mesh":{"names":["tp"],"sizes":[1],"ranks":[3]}})";
  const char* const ending = "1 not run\n2 passed, 0 failed\n";
  check_ends(run_vectors(vectors, {CONFORMANCE, "--max-ranks", "3"}), 0, {}, ending);
  check_ends(run_vectors(vectors, {MESHCOMM_COMMAND, "run", "-n", "3", CONFORMANCE, "--join"}), 0, {}, ending);
  check_ends(run_vectors(vectors, {CONFORMANCE, "--max-ranks", "1"}), 1, {}, "3 not run\n0 passed, 0 failed\n");
}

TEST_CASE("a line that is no vector is named, and nothing runs") {
  for (const std::string& bad :
       {std::string("{"), std::string("[]"), altered(kReshard, "\"world\":2", "\"world\":1"),
        altered(kReshard, "S(0)", "T(0)"), altered(kReshard, "0, 1, 2", "0,1"), altered(kReshard, "0, 1, 2", "0,1,2.5"),
        altered(kMesh, "[[1],[0]]", "[[1],null]"), altered(kMesh, "[[1],[0]]", "[[1]]")}) {
    check_ends(run_vectors(kReshard + bad), 2, {"cases.jsonl:2 is not a vector"}, "\n");
  }
  check_ends(run_vectors(""), 2, {}, "holds no vectors.\n");
  check_ends(run_vectors(kMesh, {CONFORMANCE, "absent.jsonl"}), 2, {"absent.jsonl"}, "No such file or directory.\n");
}

}  // namespace
}  // namespace meshcomm::test
