// A rank for the launcher's tests. It joins twice in a row. Then rank 1 fails as the argument says, if there is one:
//   crash          it is killed
//   close, abort   it does that to the world, and is slow to exit with 7
// The others exit with 1 as soon as they notice.
#include <csignal>
#include <iostream>
#include <string>

#include "absl/time/clock.h"
#include "meshcomm/collectives/world.h"

int main(int argc, char** argv) {
  if (!meshcomm::World::from_env().ok()) return 1;
  const meshcomm::World world = meshcomm::World::from_env().value();
  if (argc < 2) {
    std::cout << std::to_string(world.rank().value()) + " of " + std::to_string(world.size()) + "\n";
    return 0;
  }
  if (world.rank() != meshcomm::GlobalRank(1)) {
    std::cerr << world.group().barrier().ToString() + "\n";
    return 1;
  }
  const std::string failure = argv[1];
  if (failure == "crash") raise(SIGKILL);
  if (failure == "abort") world.abort(absl::AbortedError("bad batch"));
  if (failure == "close") world.close().IgnoreError();
  absl::SleepFor(absl::Milliseconds(100));
  return 7;
}
