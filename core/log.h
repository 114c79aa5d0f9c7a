#pragma once

#include <memory>
#include <string>

#include "meshcomm/core/rank.h"

namespace spdlog {
class logger;
}

namespace meshcomm::internal {

enum class LogLevel { debug, info, warning, error, off };

struct LogSettings {
  LogLevel level = LogLevel::warning;
  std::shared_ptr<spdlog::logger> logger = {};  // Null for standard error.

  // From now on, lines that reach `level` go to a clone of the program's own logger.
  void redirect_to(spdlog::logger& theirs);
};

// One world's log, each line with its rank. Any thread may write.
class Log {
 public:
  Log(GlobalRank rank, const LogSettings& settings);
  void write(LogLevel level, const std::string& message) const;

 private:
  LogLevel level_;
  std::string prefix_;
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace meshcomm::internal
