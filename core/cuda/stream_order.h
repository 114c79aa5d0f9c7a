#pragma once

#include "meshcomm/core/cuda/gpu.h"

namespace meshcomm::internal::cuda {

// Makes pieces of work run one after another, whatever their streams. No event can cross the edge of a capture, so
// captured work follows only what the same capture holds.
class StreamOrder {
 public:
  // Before a piece of work.
  absl::Status follow(const StreamState& stream) const {
    const Last& last = last_[stream.graph != nullptr];
    const bool must_wait = stream.graph != nullptr ? last.stream.id == stream.id && last.stream.stream != stream.stream
                                                   : last.stream.id != stream.id;
    return last.event && must_wait && !last.event->was_seen_done() ? last.event->make_wait(stream.stream)
                                                                   : absl::OkStatus();
  }

  // After it.
  void note(const StreamState& stream, std::shared_ptr<Event> event) {
    last_[stream.graph != nullptr] = {stream, std::move(event)};
  }

  // Whether nothing outside capture is still to run. After a fault, nothing is.
  bool is_drained() const { return !last_[0].event || last_[0].event->query().value_or(true); }

 private:
  struct Last {
    StreamState stream;
    std::shared_ptr<Event> event;
  };
  Last last_[2];  // Outside capture, and under it.
};

}  // namespace meshcomm::internal::cuda
