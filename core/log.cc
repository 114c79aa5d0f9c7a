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

void LogSettings::redirect_to(spdlog::logger& theirs) { logger = theirs.clone(theirs.name()); }

Log::Log(GlobalRank rank, const LogSettings& settings) : level_(settings.level), logger_(settings.logger) {
  const std::string name = "meshcomm rank " + std::to_string(rank.value());
  if (logger_) {
    prefix_ = name + ": ";
  } else {
    logger_ = std::make_shared<spdlog::logger>(name, std::make_shared<spdlog::sinks::stderr_sink_mt>());
    logger_->set_level(spdlog::level::trace);
  }
}

void Log::write(LogLevel level, const std::string& message) const {
  if (level >= level_) logger_->log(to_spdlog(level), spdlog::string_view_t(prefix_ + message));
}

}  // namespace meshcomm::internal
