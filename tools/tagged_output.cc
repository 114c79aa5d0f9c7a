#include "meshcomm/tools/tagged_output.h"

#include <fcntl.h>

#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/tools/sessions.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kLongestLine = 1 << 20;  // A longer one is broken.

void write_fully(int target, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(target, text.data(), text.size());
    if (written < 0 && errno != EAGAIN && errno != EINTR) return;
    pollfd writable = {target, POLLOUT};
    if (written < 0) poll_until({&writable, 1}, absl::InfiniteFuture());
    if (written > 0) text.remove_prefix(written);
  }
}

}  // namespace

// One read takes all that the pipe holds.
void TaggedOutput::Source::copy_some() {
  thread_local std::string buffer;
  buffer.resize(std::max<int>(buffer.size(), fcntl(pipe.get(), F_GETPIPE_SZ)));
  const ssize_t size = read(pipe.get(), buffer.data(), buffer.size());
  if (size == 0) return end();

  std::string lines;
  for (ssize_t index = 0; index < size; ++index) {
    const char byte = buffer[index];
    // A progress bar ends its lines with a bare carriage return.
    const bool after_return = unfinished_line.ends_with('\r') && byte != '\n';
    if (after_return || unfinished_line.size() == kLongestLine) {
      absl::StrAppend(&lines, tag, std::exchange(unfinished_line, {}), after_return ? "" : "\n");
    }
    unfinished_line += byte;
    if (byte == '\n') absl::StrAppend(&lines, tag, std::exchange(unfinished_line, {}));
  }
  write_fully(target, lines);
}

void TaggedOutput::Source::end() {
  if (!unfinished_line.empty()) write_fully(target, tag + std::exchange(unfinished_line, {}) + "\n");
  pipe = FileDescriptor();
}

TaggedOutput::~TaggedOutput() {
  keep_going_ = FileDescriptor();
  if (thread_.joinable()) thread_.join();
  for (Source& source : sources_) {
    if (source.pipe.valid()) source.copy_some();
    source.end();
  }
}

absl::StatusOr<FileDescriptor> TaggedOutput::add(int rank, int target) {
  MESHCOMM_ASSIGN_OR_RETURN(Pipe pipe, make_pipe());
  fcntl(pipe.reader.get(), F_SETFL, O_NONBLOCK);
  sources_.push_back({std::move(pipe.reader), target, absl::StrCat("[", rank, "] ")});
  return std::move(pipe.writer);
}

absl::Status TaggedOutput::start() {
  if (sources_.empty()) return absl::OkStatus();
  MESHCOMM_ASSIGN_OR_RETURN(Pipe pipe, make_pipe());
  keep_going_ = std::move(pipe.writer);
  try {
    thread_ = std::thread([this, stop = std::move(pipe.reader)] { copy_until(stop); });
  } catch (const std::system_error& error) {
    return resource_error("start a thread for the ranks' output", error.code().value());
  }
  return absl::OkStatus();
}

void TaggedOutput::copy_until(const FileDescriptor& stop) {
  std::vector<pollfd> ready(sources_.size() + 1);
  ready.back() = {stop.get(), POLLIN};
  while (ready.back().revents == 0) {
    for (size_t index = 0; index < sources_.size(); ++index) ready[index] = {sources_[index].pipe.get(), POLLIN};
    poll_until(absl::MakeSpan(ready), absl::InfiniteFuture());
    for (size_t index = 0; index < sources_.size(); ++index) {
      if (ready[index].revents != 0) sources_[index].copy_some();
    }
  }
}

}  // namespace meshcomm::internal
