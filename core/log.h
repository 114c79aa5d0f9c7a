#pragma once

#include <memory>
#include <string>

#include "meshcomm/core/rank.h"

namespace spdlog {
class logger;
}

namespace meshcomm::internal {

enum class LogLevel { debug, info, warning, error, off };

// One world's log, on standard error, each line with its rank. Any thread may write.
class Log {
 public:
  Log(GlobalRank rank, LogLevel level);
  void write(LogLevel level, const std::string& message) const;

 private:
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace meshcomm::internal
