// The `meshcomm` command. It only picks the subcommand, which reads its own flags.
#include <iomanip>
#include <iostream>
#include <string_view>

#include "meshcomm/tools/subcommands.h"

namespace meshcomm::internal {
namespace {

struct Subcommand {
  std::string_view name;
  int (*main)(int argc, char** argv);
  std::string_view summary;
};

constexpr Subcommand kSubcommands[] = {
    {"run", run_main, "Start the ranks of a job"},
    {"doctor", doctor_main, "Print what a job would find here, and try a collective"},
    {"plan", plan_main, "Show how a tensor would move from one layout to another"},
    {"checkpoint", checkpoint_main, "Show, verify or merge a checkpoint"},
    {"trace", trace_main, "Say where the ranks of a job diverged, and which was slowest"},
};

void print_usage(std::ostream& out) {
  out << "Usage: meshcomm COMMAND [ARGS...]\n       meshcomm --version\n\nCommands:\n";
  for (const Subcommand& subcommand : kSubcommands) {
    out << "  " << std::left << std::setw(12) << subcommand.name << subcommand.summary << "\n";
  }
  out << "\n`meshcomm COMMAND --help` describes one.\n";
}

int dispatch(int argc, char** argv) {
  if (argc < 2) {
    print_usage(std::cerr);
    return kUsageExitCode;
  }
  const std::string_view word = argv[1];
  for (const Subcommand& subcommand : kSubcommands) {
    if (word == subcommand.name) return subcommand.main(argc - 1, argv + 1);
  }
  if (word == "--version") {
    std::cout << "meshcomm " MESHCOMM_VERSION "\n";
  } else if (word == "--help" || word == "-h") {
    print_usage(std::cout);
  } else {
    std::cerr << "meshcomm: there is no command \"" << word << "\". See `meshcomm --help`.\n";
    return kUsageExitCode;
  }
  return 0;
}

}  // namespace
}  // namespace meshcomm::internal

int main(int argc, char** argv) { return meshcomm::internal::dispatch(argc, argv); }
