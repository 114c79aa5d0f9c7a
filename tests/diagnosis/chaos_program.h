// A random program over a random mesh, and a fault that strikes one of its ranks. All of it follows from a seed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/diagnosis/backends.h"

namespace meshcomm::test {

struct ChaosStep {
  enum class Kind { all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, ring, barrier, reshard };
  Kind kind;
  int group;  // A mesh dim; one past the last is the world group.
  int64_t count;
  int root;  // Modulo the group's size.
  bool in_world_memory, started;
  std::string label;
};

struct Chaos {
  enum class Fault { kill, exit, leave, stop, delay, misdirect, cut };
  // How a misdirected rank's step differs from the others'.
  enum class Slip { label, count, kind, root, group, skip, refused };

  // Where no link can be cut, a kill takes the place of that.
  Chaos(int seed, bool can_cut);
  std::string describe() const;

  int seed;
  Backend backend;
  int size;
  std::vector<MeshDim> dims;
  std::vector<int> ranks;
  std::vector<ChaosStep> steps;

  Fault fault;
  Slip slip;
  int victim;
  int at_step;            // -1 is the making of the mesh, and steps.size() the closing.
  absl::Duration offset;  // From the start of that step.
  absl::Duration pause;   // Of a delay.
  bool others_stay;       // After their error, until all have had one.
};

inline constexpr const char* kFaultNames[] = {"kill", "exit", "leave", "stop", "delay", "misdirect", "cut"};

// Runs one rank's part, but for closing, and returns its first error. It throws on wrong data with an OK status.
// `strike` is called on the victim at its step, and ends the program by returning an error.
absl::Status run_chaos(const Chaos& chaos, const World& world, const std::function<absl::Status()>& strike);

}  // namespace meshcomm::test
