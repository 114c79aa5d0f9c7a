// `meshcomm run`: its flags, and what it says when the job is over.
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/tools/flags.h"
#include "meshcomm/tools/job.h"

namespace meshcomm::internal {
namespace {

class RunHelp : public CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string name) const override {
    return "Usage: " + name + " -n N PROGRAM [ARGS...]\n";
  }
};

// As a shell would give them.
int exit_code_for(const absl::Status& failure_to_start) {
  if (absl::IsNotFound(failure_to_start)) return 127;
  return absl::IsFailedPrecondition(failure_to_start) ? 126 : 1;
}

}  // namespace

int run_main(int argc, char** argv) {
  CLI::App app("Starts N copies of PROGRAM as the ranks of one job, and stops them all when one fails.",
               "meshcomm run");
  app.formatter(std::make_shared<RunHelp>());
  app.prefix_command();  // From PROGRAM on, nothing is ours.
  std::string count;     // As text, since CLI11 would read 010 as 8.
  app.add_option("-n", count, "How many ranks to start")->type_name("N");
  if (const std::optional<int> exit_code = parse_flags(app, argc, argv)) return *exit_code;

  JobSpec job = {.command = app.remaining()};
  if (!job.command.empty() && job.command.front() == "--") {
    job.command.erase(job.command.begin());
  } else if (!job.command.empty() && job.command.front().starts_with('-')) {
    return usage_error(app, "there is no flag " + job.command.front());
  }
  if (app.count("-n") == 0) return usage_error(app, "give the number of ranks before the program, as in -n 4");
  if (!absl::SimpleAtoi(count, &job.size) || job.size < 1 || job.size > kMaxJobSize) {
    return usage_error(app, absl::StrCat("-n is \"", count, "\". Give a whole number from 1 to ", kMaxJobSize));
  }
  if (job.command.empty()) return usage_error(app, "give the program to run");

  const absl::StatusOr<JobResult> result = run_job(job);
  if (!result.ok()) {
    std::cerr << "meshcomm run: " << result.status().message() << "\n";
    return exit_code_for(result.status());
  }
  if (result->exit_code() != 0) std::cerr << "meshcomm run: " + result->describe() + "\n";
  return result->exit_code();
}

}  // namespace meshcomm::internal
