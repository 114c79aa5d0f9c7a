// States for the tests of saving and loading.
#pragma once

#include <fstream>
#include <set>

#include "meshcomm/meshcomm.h"
#include "tests/checkpoint/files.h"

namespace meshcomm::test {

inline Tensor meta(Dims shape, DType dtype = DType::int64) {
  return VALUE(Tensor::empty(shape, dtype, Device::meta()));
}
inline Tensor filled(const World& world, Dims shape) { return tensor_of(world, Ints(count_of(shape), -1), shape); }
inline Tensor counted(const World& world, Dims shape, int64_t first = 0) {
  return tensor_of(world, iota(count_of(shape), first), shape);
}
inline DTensor spread(const DeviceMesh& mesh, const std::string& placements, Dims shape, int64_t first = 0) {
  return VALUE(DTensor::distribute(counted(mesh.world(), shape, first), mesh, VALUE(parse_placements(placements))));
}
inline Ints values_at(const StateDict& state, const std::string& name) {
  return values_of(VALUE(full_tensor(state.at(name))));
}

// Everything in a checkpoint, as plain tensors.
inline StateDict load_whole(const ProcessGroup& group, const fs::path& path) {
  StateDict state = VALUE(checkpoint::describe(path));
  EXPECT_OK(checkpoint::load(group, path, state));
  return state;
}

using NameSet = std::set<std::string>;
inline NameSet names_in(const fs::path& directory) {
  NameSet names;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  return names;
}

// What this thread has asked the system to read so far.
inline int64_t bytes_read() {
  std::string label;
  int64_t count = 0;
  EXPECT(std::ifstream("/proc/thread-self/io") >> label >> count);
  return count;
}

}  // namespace meshcomm::test
