#include <CLI/CLI.hpp>
#include <iostream>

#include "bench/reshard/measurements.h"

int main(int argc, char** argv) {
  CLI::App app("Times planning and resharding, and checks the data that it moves.", "reshard_perf");
  app.require_subcommand(1);
  int rounds = 7;
  app.add_option("--rounds", rounds, "Timings to take the median of")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  app.fallthrough();
  const CLI::App* const plan = app.add_subcommand("plan", "One rank's plan on up to 16,384 ranks. Needs no job.");
  const CLI::App* const copy = app.add_subcommand("copy", "A warm copy_from beside the bare collective, on any job.");
  app.add_subcommand("model", "GPT-2's weights from 4 FSDP ranks to 2 tensor-parallel ones, on a job of 6.");
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = plan->parsed()   ? meshcomm::bench::time_plans(rounds)
                              : copy->parsed() ? meshcomm::bench::time_copies(rounds)
                                               : meshcomm::bench::time_model(rounds);
  if (!status.ok()) std::cerr << "reshard_perf: " + std::string(status.message()) + "\n";
  return status.ok() ? 0 : 1;
}
