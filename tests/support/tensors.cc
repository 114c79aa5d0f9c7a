#include "tests/support/tensors.h"

#include <cstring>
#include <numeric>
#include <random>

namespace meshcomm::test {

Ints iota(int64_t count, int64_t first) {
  Ints values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Bytes random_bytes(int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(count + sizeof(uint64_t));
  for (int64_t at = 0; at < count; at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof(word));
  }
  bytes.resize(count);
  return bytes;
}

Bytes bytes_of(const Tensor& tensor) {
  Bytes bytes(tensor.nbytes());
  EXPECT_OK(VALUE(Tensor::view(bytes.data(), tensor.shape(), tensor.dtype(), Device::cpu())).copy_from(tensor));
  return bytes;
}

void set_bytes(const Tensor& tensor, const Bytes& bytes) {
  EXPECT_EQ(static_cast<int64_t>(bytes.size()), tensor.nbytes());
  void* const data = const_cast<uint8_t*>(bytes.data());
  EXPECT_OK(tensor.copy_from(VALUE(Tensor::view(data, tensor.shape(), tensor.dtype(), Device::cpu()))));
}

}  // namespace meshcomm::test
