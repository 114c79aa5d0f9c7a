// The entry points of libFuzzer.
#include <cstdint>
#include <fstream>

#include "tests/rendezvous/fuzz_target.h"

// The last argument is the corpus folder, which gets the samples.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::string corpus = (*argv)[*argc - 1];
  int count = 0;
  for (const std::string& sample : meshcomm::test::rendezvous_samples()) {
    std::ofstream(corpus + "/sample" + std::to_string(count++), std::ios::binary) << sample;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  meshcomm::test::feed_rendezvous({data, data + size});
  return 0;
}
