// meshcomm_conformance runs vector files on real processes.
//
// For each size of world it starts that many copies of itself with --join. Their rank 0 prints the failures, and notes
// each verdict in a file as it comes. A call that fails may break the world, and a crash ends it, so the job stops
// there; the verdicts tell where, and a new job goes on from the next vector.
#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>

#include "absl/strings/str_cat.h"
#include "checker.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/file_descriptor.h"
#include "meshcomm/tools/flags.h"
#include "meshcomm/tools/job.h"

namespace meshcomm::conformance {
namespace {

// A job's verdicts are kJoined and then one letter for each vector.
constexpr char kJoined = 'J', kPassed = 'P', kFailed = 'F';

struct Tally {
  int64_t passed = 0, failed = 0;
};

int print_error(const absl::Status& failure, int exit_code) {
  std::cerr << absl::StrCat("meshcomm_conformance: ", failure.message(), "\n");
  return exit_code;
}

void print_failure(const Vector& vector, const std::string& lines) {
  std::string call;
  if (const auto* const tensor = std::get_if<TensorVector>(&vector.expected)) {
    call = absl::StrCat(to_string(tensor->shape), tensor->from ? " from " + to_string(*tensor->from) : "", " to ",
                        to_string(tensor->to), " on ");
  }
  std::cout << "FAILED " << vector.id << ": " << call << vector.grid << "\n" << lines << std::flush;
}

int print_summary(const Tally& tally, int64_t total) {
  const int64_t skipped = total - tally.passed - tally.failed;
  if (skipped > 0) std::cout << skipped << " not run\n";
  std::cout << tally.passed << " passed, " << tally.failed << " failed" << '\n' << std::flush;
  return tally.failed == 0 && tally.passed > 0 ? 0 : 1;
}

// Runs those of the vectors that the world has ranks for, up to the first call that fails.
Tally run_on(const World& world, const std::vector<Vector>& vectors, std::ostream& verdicts) {
  Tally tally;
  Checker checker(world);
  verdicts << kJoined << std::flush;
  for (const Vector& vector : vectors) {
    if (vector.world > world.size()) continue;
    // No rank can fail this vector before rank 0 has judged the last.
    const absl::Status ready = world.group().barrier();
    const absl::StatusOr<std::string> differences = ready.ok() ? checker.differences(vector) : ready;
    const bool passed = differences.ok() && differences->empty();
    if (!passed && world.rank() == GlobalRank(0)) {
      print_failure(vector, differences.ok() ? *differences : "  " + differences.status().ToString() + "\n");
    }
    ++(passed ? tally.passed : tally.failed);
    verdicts << (passed ? kPassed : kFailed) << std::flush;
    if (differences.ok()) continue;
    world.abort(differences.status());
    break;
  }
  return tally;
}

int run_as_rank(const std::vector<Vector>& vectors, const std::string& verdicts_path) {
  const absl::StatusOr<World> world = World::from_env();
  if (!world.ok()) return print_error(world.status(), 1);
  const bool speaks = world->rank() == GlobalRank(0);
  std::ofstream verdicts;
  if (speaks && !verdicts_path.empty()) verdicts.open(verdicts_path);
  const Tally tally = run_on(*world, vectors, verdicts);
  const absl::Status closed = world->close();
  if (!closed.ok() && tally.failed == 0) return print_error(closed, 1);
  return speaks && verdicts_path.empty() ? print_summary(tally, std::ssize(vectors)) : 0;
}

// A file with no name, which the ranks open through this process.
struct SharedFile {
  internal::FileDescriptor descriptor{memfd_create("meshcomm_conformance", MFD_CLOEXEC)};
  std::string path = absl::StrCat("/proc/", getpid(), "/fd/", descriptor.get());
};

// Runs one job, and takes the vectors that it judged off `vectors`.
absl::Status launch(absl::Span<const Vector>& vectors, Tally& tally) {
  const SharedFile input;
  const SharedFile output;
  std::ofstream lines(input.path);
  for (const Vector& vector : vectors) lines << vector.line << "\n";
  if (!lines.flush()) return internal::resource_error("pass the vectors to the ranks");

  const int size = vectors.front().world;
  MESHCOMM_ASSIGN_OR_RETURN(
      const internal::JobResult result,
      internal::run_job(
          {{std::filesystem::read_symlink("/proc/self/exe"), "--join", "--verdicts", output.path, input.path}, size}));
  std::string verdicts;
  std::ifstream(output.path) >> verdicts;
  if (result.signal != 0) return absl::CancelledError(result.describe());
  if (verdicts.empty()) {
    return absl::UnavailableError(absl::StrCat("a world of ", size, " ranks could not start. If it lacks GPUs, use ",
                                               "--max-ranks or --device cpu."));
  }
  tally.passed += std::count(verdicts.begin(), verdicts.end(), kPassed);
  tally.failed += std::count(verdicts.begin(), verdicts.end(), kFailed);
  vectors.remove_prefix(verdicts.size() - 1);
  if (result.exit_code() == 0) return absl::OkStatus();
  std::cout << "The job of " << size << " ranks ended badly: " << result.describe() << '\n' << std::flush;
  if (verdicts.back() == kFailed) return absl::OkStatus();  // Rank 0 has told of it.
  ++tally.failed;
  if (vectors.empty()) {
    --tally.passed;  // Closing the world is part of its last vector.
  } else {
    print_failure(vectors.front(), "");
    vectors.remove_prefix(1);
  }
  return absl::OkStatus();
}

int run_as_launcher(const std::vector<Vector>& vectors, int max_ranks) {
  std::map<int, std::vector<Vector>> by_world;
  for (const Vector& vector : vectors) {
    if (vector.world <= max_ranks) by_world[vector.world].push_back(vector);
  }
  Tally tally;
  for (const auto& [size, of_size] : by_world) {
    std::cout << "Running " << of_size.size() << " vectors on a world of " << size << '\n' << std::flush;
    for (absl::Span<const Vector> left = of_size; !left.empty();) {
      const absl::Status launched = launch(left, tally);
      if (launched.ok()) continue;
      print_error(launched, 1);
      print_summary(tally, std::ssize(vectors));
      return 1;
    }
  }
  return print_summary(tally, std::ssize(vectors));
}

int run(int argc, char** argv) {
  CLI::App app("Checks meshes and DTensors against vectors of expected results, on real processes.",
               "meshcomm_conformance");
  std::vector<std::string> paths;
  std::string device, verdicts;
  int max_ranks = internal::kMaxJobSize;
  bool join = false;
  app.add_option("FILE", paths, "Vectors, one JSON object on each line")->required();
  app.add_option("--device", device, "Where the tensors are; by default as MESHCOMM_DEVICE says")
      ->check(CLI::IsMember({"cpu", "cuda"}, CLI::ignore_case));
  auto* const limit = app.add_option("--max-ranks", max_ranks, "Leave out the vectors that need more ranks")
                          ->check(CLI::Range(1, internal::kMaxJobSize));
  app.add_flag("--join", join, "Start no ranks: be one of those that a launcher has started")->excludes(limit);
  app.add_option("--verdicts", verdicts)->group("");
  if (const std::optional<int> exit_code = internal::parse_flags(app, argc, argv)) return *exit_code;

  const absl::StatusOr<std::vector<Vector>> vectors = read_vectors(paths);
  if (!vectors.ok()) return print_error(vectors.status(), internal::kUsageExitCode);
  if (!device.empty()) setenv("MESHCOMM_DEVICE", device.c_str(), 1);
  setenv("MESHCOMM_TIMEOUT", "60s", 0);
  return join ? run_as_rank(*vectors, verdicts) : run_as_launcher(*vectors, max_ranks);
}

}  // namespace
}  // namespace meshcomm::conformance

int main(int argc, char** argv) { return meshcomm::conformance::run(argc, argv); }
