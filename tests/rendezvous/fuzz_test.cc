#include <random>

#include "absl/strings/escaping.h"
#include "tests/rendezvous/fuzz_target.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

namespace meshcomm::test {
namespace {

TEST_CASE("damaged messages crash no parser, and get no stranger into a meeting") {
  require_all_ok(run_processes(1, [](int) {
    std::mt19937 random(11);
    for (const std::string& sample : rendezvous_samples()) {
      for (int round = 0; round < 100; ++round) {
        std::string bytes = sample;
        for (int edits = round % 4; edits > 0 && !bytes.empty(); --edits) {
          bytes.replace(random() % bytes.size(), random() % 3, random() % 3, static_cast<char>(random()));
        }
        const Context input(absl::CHexEscape(bytes));
        feed_rendezvous(bytes);
      }
    }
  }));
}

}  // namespace
}  // namespace meshcomm::test
