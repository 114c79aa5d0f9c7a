#pragma once

#include <CLI/CLI.hpp>
#include <iostream>
#include <optional>
#include <string>

#include "meshcomm/tools/subcommands.h"

namespace meshcomm::internal {

// Prints one line, and gives the exit code.
inline int usage_error(const CLI::App& app, const std::string& message) {
  std::cerr << app.get_name() << ": " << message << ". See `" << app.get_name() << " --help`.\n";
  return kUsageExitCode;
}

// An exit code if the subcommand should end here, having printed its help or what is wrong.
inline std::optional<int> parse_flags(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : usage_error(app, error.what());
  }
}

}  // namespace meshcomm::internal
