#pragma once

#include <cstdint>

#include "meshcomm/backends/communicator.h"

namespace meshcomm::internal {

// What is remembered of one operation, to show it in an error. Plain words, so that noting it costs a few stores.
// FlightRecorder::note() lists the fields, in this order.
struct CallRecord {
  static constexpr int kDims = 5;
  static constexpr int kLabelBytes = 40;

  uint64_t number;       // On its chain, counting from 1.
  uint64_t fingerprint;  // Of the chain up to and with it.
  const char* origin;    // The higher call that issued it, or null.
  int32_t peer;          // A group rank.
  uint32_t refusals;     // Calls refused on its chain since the one before.
  OpKind kind;
  uint8_t dtype, reduce, dims;
  bool on_cuda, uneven, label_is_cut;
  uint8_t label_bytes;
  int64_t shape[kDims];
  char label[kLabelBytes];

  Chain chain() const {
    return kind == OpKind::send ? Chain::sends : kind == OpKind::recv ? Chain::receives : Chain::collectives;
  }
};

}  // namespace meshcomm::internal
