#include "tests/simulator/nccl_call.h"

#include "meshcomm/core/cuda/elements.h"
#include "tests/simulator/machine.h"

namespace meshcomm::simulator {
namespace {

namespace cuda = internal::cuda;

// In the order of ncclDataType_t.
constexpr DType kDTypes[] = {DType::int8,    DType::uint8,    DType::int32,         DType::uint32,
                             DType::int64,   DType::uint64,   DType::float16,       DType::float32,
                             DType::float64, DType::bfloat16, DType::float8_e4m3fn, DType::float8_e5m2};
constexpr const char* kDTypeNames[] = {"int8",    "uint8",   "int32",   "uint32",   "int64",       "uint64",
                                       "float16", "float32", "float64", "bfloat16", "float8_e4m3", "float8_e5m2"};
constexpr const char* kOpNames[] = {"sum", "prod", "max", "min", "avg"};

template <class Wide, class Combine>
void with_combiner(ncclRedOp_t op, Combine combine) {
  // `a != a` is a NaN, which min and max drop.
  // NOLINTBEGIN(misc-redundant-expression)
  if (op == ncclMax) return combine([](Wide a, Wide b) { return b > a || a != a ? b : a; });
  if (op == ncclMin) return combine([](Wide a, Wide b) { return b < a || a != a ? b : a; });
  // NOLINTEND(misc-redundant-expression)
  using Wrapping = std::conditional_t<std::is_integral_v<Wide>, uint64_t, Wide>;
  if (op == ncclProd) return combine([](Wrapping a, Wrapping b) { return static_cast<Wide>(a * b); });
  combine([](Wrapping a, Wrapping b) { return static_cast<Wide>(a + b); });
}

template <class T>
void accumulate_integers(T* total, const T* input, int64_t count, ncclRedOp_t op, int hop, int size) {
  if (hop == 0) {
    std::copy_n(input, count, total);
  } else {
    with_combiner<T>(op, [&](auto combine) { std::transform(total, total + count, input, total, combine); });
  }
  if (op != ncclAvg || hop != size - 1) return;
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  for (int64_t at = 0; at < count; ++at) total[at] = static_cast<T>(total[at] / static_cast<Wide>(size));
}

template <class Element, class Stored = typename Element::Stored>
void accumulate_floats(Stored* total, const Stored* input, int64_t count, ncclRedOp_t op, int hop, int size) {
  using Wide = typename Element::Wide;
  const Wide scale = Element::widen(Element::narrow(Wide{1} / static_cast<Wide>(size)));
  const auto scaled = [&](Stored value) {
    return op == ncclAvg ? Element::narrow(Element::widen(value) * scale) : value;
  };
  if (hop == 0) {
    std::transform(input, input + count, total, scaled);
    return;
  }
  with_combiner<Wide>(op, [&](auto combine) {
    for (int64_t at = 0; at < count; ++at) {
      total[at] = Element::narrow(combine(Element::widen(total[at]), Element::widen(scaled(input[at]))));
    }
  });
}

}  // namespace

const char* Signature::name() const {
  constexpr const char* kNames[] = {"ncclBroadcast",     "ncclAllReduce", "ncclReduce", "ncclAllGather",
                                    "ncclReduceScatter", "ncclAlltoAll",  "ncclGather", "ncclScatter",
                                    "ncclSend",          "ncclRecv"};
  return kNames[static_cast<int>(verb)];
}

std::string Signature::describe() const {
  std::string text = absl::StrCat(name(), " of ", count, " ", kDTypeNames[dtype]);
  if (reduces()) absl::StrAppend(&text, ", ", kOpNames[op]);
  if (verb == Verb::broadcast || verb == Verb::reduce || verb == Verb::gather || verb == Verb::scatter) {
    absl::StrAppend(&text, ", root ", root);
  }
  if (group_size > 1) absl::StrAppend(&text, ", number ", place_in_group + 1, " in a group of ", group_size);
  return is_replay ? text + ", from a graph" : text;
}

int64_t Signature::block_bytes() const { return static_cast<int64_t>(count) * size_of(kDTypes[dtype]); }

int64_t Signature::in_bytes(int rank, int size) const {
  if (verb == Verb::recv || ((verb == Verb::broadcast || verb == Verb::scatter) && rank != root)) return 0;
  return block_bytes() * (verb == Verb::reduce_scatter || verb == Verb::all_to_all || verb == Verb::scatter ? size : 1);
}

int64_t Signature::out_bytes(int rank, int size) const {
  if (verb == Verb::send || ((verb == Verb::reduce || verb == Verb::gather) && rank != root)) return 0;
  return block_bytes() * (verb == Verb::all_gather || verb == Verb::all_to_all || verb == Verb::gather ? size : 1);
}

std::vector<Access> NcclCall::accesses(int rank, int size) const {
  const Access read{in, signature.in_bytes(rank, size), false};
  const Access write{out, signature.out_bytes(rank, size), true};
  // In place, the smaller buffer is this rank's block of the larger.
  const int64_t own_block = rank * signature.block_bytes();
  const int64_t in_place = read.run_bytes == write.run_bytes  ? 0
                           : read.run_bytes < write.run_bytes ? own_block
                                                              : -own_block;
  const bool is_in_place = reinterpret_cast<intptr_t>(in) - reinterpret_cast<intptr_t>(out) == in_place;
  if (conflict(read, write) && (!is_in_place || signature.verb == Verb::all_to_all)) {
    violation(signature.name(), " was given buffers that overlap and are not in place");
  }
  for (const Access& access : {read, write}) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(access.address) % size_of(kDTypes[signature.dtype]) == 0;
    if (signature.reduces() && access.run_bytes > 0 && !is_aligned)
      violation(signature.name(), " was given a misaligned buffer");
  }
  // A root that broadcasts in place changes nothing, so others may read the buffer meanwhile.
  if (signature.verb == Verb::broadcast && rank == signature.root && is_in_place) return {read};
  return {read, write};
}

void accumulate(std::byte* total, const std::byte* input, int64_t bytes, const Signature& signature, int hop,
                int size) {
  cuda::with_element(kDTypes[signature.dtype], [&]<class Element>(Element) {
    using Stored = typename Element::Stored;
    const auto to = reinterpret_cast<Stored*>(total);
    const auto from = reinterpret_cast<const Stored*>(input);
    const int64_t count = bytes / sizeof(Stored);
    if constexpr (std::is_floating_point_v<typename Element::Wide>) {
      accumulate_floats<Element>(to, from, count, signature.op, hop, size);
    } else if constexpr (std::is_integral_v<Stored>) {
      accumulate_integers(to, from, count, signature.op, hop, size);
    }
  });
}

}  // namespace meshcomm::simulator
