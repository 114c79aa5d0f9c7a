// Each subcommand is a program of its own: it gets the command line from its own name on, and returns the exit code.
#pragma once

namespace meshcomm::internal {

inline constexpr int kUsageExitCode = 2;

int checkpoint_main(int argc, char** argv);
int doctor_main(int argc, char** argv);
int plan_main(int argc, char** argv);
int run_main(int argc, char** argv);
int trace_main(int argc, char** argv);

}  // namespace meshcomm::internal
