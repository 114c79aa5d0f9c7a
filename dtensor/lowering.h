#pragma once

#include "meshcomm/dtensor/program.h"
#include "meshcomm/dtensor/route.h"

namespace meshcomm::internal {

// The buffers of a lowered route, in the order that Program::run takes them.
enum Buffer { kSource, kTarget, kScratch };

// What a route runs on.
struct Setting {
  Device device;
  Shape source_strides, target_strides;
  bool aliased;  // The source and the target share memory, so the source is set aside first.
};

struct LoweredRoute {
  Program program;
  int64_t scratch_bytes;
};

// Turns regions into addresses. Only what a backend cannot take as it lies is packed.
LoweredRoute lower(const Route& route, const Setting& setting);

// Reduces the terms at `terms`, one fold after another, into `to`. The terms are left as they are.
void fold_terms(Program& program, ScratchSpace& scratch, Place to, std::vector<Place> terms,
                absl::Span<const Fold> folds, int64_t count, DType dtype);

}  // namespace meshcomm::internal
