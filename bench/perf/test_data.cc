#include "bench/perf/test_data.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "meshcomm/core/hash.h"
#include "meshcomm/core/reduction.h"

namespace meshcomm::bench {
namespace {

void append_random(uint64_t seed, int64_t bytes, Bytes& to) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(bytes / sizeof(uint64_t) + 1);
  std::generate(words.begin(), words.end(), std::ref(random));
  const auto* const first = reinterpret_cast<const uint8_t*>(words.data());
  to.insert(to.end(), first, first + bytes);
}

// One element of a reduction. Two members have values of their own and the rest a neutral one, so that the result is
// a whole number up to 4, which every dtype holds exactly, for any number of members and in any order of addition.
struct Terms {
  int first, second, neutral, result;
};

Terms terms_of(ReduceOp reduce, uint64_t random, int members) {
  const int a = 1 + static_cast<int>(random & 1);
  const int b = 1 + static_cast<int>(random >> 1 & 1);
  if (members == 1) return {a, 0, 0, a};
  if (reduce == ReduceOp::sum) return {a, b, 0, a + b};
  if (reduce == ReduceOp::product) return {a, b, 1, a * b};
  if (reduce == ReduceOp::min) return {a - 1, b, 2, std::min(a - 1, b)};
  if (reduce == ReduceOp::max) return {a - 1, b - 1, 0, std::max(a, b) - 1};
  return {a - 1, a + 1, a, a};
}

using Element = std::array<std::byte, 16>;

Element encode(int number, DType dtype) {
  Element element{};
  const DType real = dtype == DType::complex64 ? DType::float32 : dtype == DType::complex128 ? DType::float64 : dtype;
  const auto value = static_cast<float>(number);
  if (real >= DType::float8_e4m3fn) {
    internal::cast_on_cpu(element.data(), real, reinterpret_cast<const std::byte*>(&value), DType::float32, 1);
  } else {
    element[0] = static_cast<std::byte>(dtype == DType::boolean ? std::min(number, 1) : number);
  }
  return element;
}

TestData for_reduction(const Collective& collective, const Call& call, uint64_t check) {
  const int rank = call.group.rank().value();
  const int members = call.group.size();
  const int64_t element = size_of(call.in.dtype());
  std::array<Element, 5> numbers{};
  for (int number = 0; number < std::ssize(numbers); ++number) numbers[number] = encode(number, call.in.dtype());

  const uint64_t seed = internal::mix(check, call.group.members()[0].value());
  const int64_t first_kept = collective.splits_input ? rank * call.out.numel() : 0;
  TestData data{Bytes(call.in.nbytes()), Bytes(call.out.nbytes())};
  for (int64_t at = 0; at < call.in.numel(); ++at) {
    const uint64_t random = internal::mix(seed, at);
    const Terms terms = terms_of(call.reduce, random, members);
    const uint64_t turn = (rank + (random >> 2)) % members;
    const int own = turn == 0 ? terms.first : turn == 1 ? terms.second : terms.neutral;
    std::memcpy(&data.input[at * element], numbers[own].data(), element);
    if (at >= first_kept && at < first_kept + call.out.numel()) {
      std::memcpy(&data.expected[(at - first_kept) * element], numbers[terms.result].data(), element);
    }
  }
  return data;
}

TestData for_copy(const Collective& collective, const Call& call, uint64_t check) {
  const int rank = call.group.rank().value();
  const int members = call.group.size();
  const int pieces = collective.splits_input ? members : 1;
  const auto append_piece = [&](int sender, int piece, Bytes& to) {
    const uint64_t seed = internal::mix(internal::mix(check, call.group.members()[sender].value()), piece);
    append_random(seed, call.in.nbytes() / pieces, to);
  };
  TestData data;
  for (int piece = 0; piece < pieces; ++piece) append_piece(rank, piece, data.input);
  const int source = collective.source == Source::root ? call.root.value() : (rank + members - 1) % members;
  for (int sender = 0; sender < members; ++sender) {
    if (collective.joins_output() || sender == source) append_piece(sender, rank % pieces, data.expected);
  }
  return data;
}

}  // namespace

TestData make_test_data(const Collective& collective, const Call& call, uint64_t check) {
  TestData data = (collective.reduces() ? for_reduction : for_copy)(collective, call, check);
  if (collective.only_root_receives && call.group.rank() != call.root) data.expected.clear();
  return data;
}

}  // namespace meshcomm::bench
