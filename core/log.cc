#include "meshcomm/core/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace meshcomm::internal {
namespace {

spdlog::level::level_enum to_spdlog(LogLevel level) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                                   spdlog::level::err, spdlog::level::off};
  return kLevels[static_cast<int>(level)];
}

}  // namespace

Log::Log(GlobalRank rank, LogLevel level)
    : logger_(std::make_shared<spdlog::logger>("meshcomm rank " + std::to_string(rank.value()),
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  logger_->set_level(to_spdlog(level));
}

void Log::write(LogLevel level, const std::string& message) const {
  logger_->log(to_spdlog(level), spdlog::string_view_t(message));
}

}  // namespace meshcomm::internal
