#include "meshcomm/backends/nccl/lowering.h"

#include "meshcomm/core/cuda/launches.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::nccl {
namespace {

// A reduction in NCCL's terms.
struct Native {
  ncclDataType_t type;
  ncclRedOp_t op;
  int64_t scalar_bytes;  // A complex number is two scalars.
};

std::optional<Native> native_reduction(DType dtype, ReduceOp reduce) {
  constexpr ncclRedOp_t kOps[] = {ncclSum, ncclProd, ncclMin, ncclMax, ncclSum};
  constexpr std::pair<DType, ncclDataType_t> kTypes[] = {
      {DType::float32, ncclFloat32}, {DType::bfloat16, ncclBfloat16}, {DType::float16, ncclFloat16},
      {DType::float64, ncclFloat64}, {DType::int8, ncclInt8},         {DType::uint8, ncclUint8},
      {DType::int32, ncclInt32},     {DType::uint32, ncclUint32},     {DType::int64, ncclInt64},
      {DType::uint64, ncclUint64},   {DType::complex64, ncclFloat32}, {DType::complex128, ncclFloat64}};
  if (dtype == DType::boolean) {
    return Native{ncclUint8, reduce == ReduceOp::product || reduce == ReduceOp::min ? ncclMin : ncclMax, 1};
  }
  // An integer sum may wrap although its average fits. fp8 is left out because NCCL would round it at every hop.
  const bool is_integer = !is_floating(dtype) && !is_complex(dtype);
  if (reduce == ReduceOp::avg ? is_integer : reduce == ReduceOp::product && is_complex(dtype)) return std::nullopt;
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == dtype) return Native{theirs, kOps[static_cast<int>(reduce)], size_of(dtype) / (is_complex(dtype) + 1)};
  }
  return std::nullopt;
}

// One member's part of a buffer, in bytes.
struct Piece {
  int64_t offset = 0, bytes = 0;
};
using Pieces = absl::InlinedVector<Piece, 16>;

// The room for each member's contribution to what `rank` reduces with our kernel.
int64_t slot_bytes(const FlatOp& op, int rank, int size) {
  const int64_t bytes = (op.in_counts.empty() ? op.count : op.in_counts[rank]) * size_of(op.dtype);
  return round_up(op.kind == OpKind::reduce_scatter ? bytes : ceil_div(bytes, size), cuda::kWidestAccess);
}

class Lowering : LaunchSite {
 public:
  explicit Lowering(const LaunchSite& site) : LaunchSite(site) {}

  absl::Status queue_collective(const FlatOp& op) {
    const bool is_even = op.in_counts.empty() && op.out_counts.empty();
    const size_t bytes = op.bytes();
    if (op.kind == OpKind::barrier || (is_even && bytes == 0)) return absl::OkStatus();
    if (is_reduction(op.kind)) {
      const std::optional<Native> native = native_reduction(op.dtype, op.reduce);
      return native ? reduce_with_nccl(op, *native) : reduce_with_our_kernel(op);
    }
    const int root = op.peer.value();
    switch (op.kind) {
      case OpKind::broadcast:
        return await_launch(api.broadcast(op.in, op.out, bytes, ncclUint8, root, comm, stream.stream));
      case OpKind::all_gather:
        if (!is_even) return all_gather(op.in, op.out, pieces(op, op.out_counts));
        return await_launch(api.all_gather(op.in, op.out, bytes, ncclUint8, comm, stream.stream));
      case OpKind::gather:
        if (!is_even || api.gather == nullptr) return gather(op.in, op.out, pieces(op, op.out_counts), root);
        return await_launch(api.gather(op.in, op.out, bytes, ncclUint8, root, comm, stream.stream));
      case OpKind::scatter:
        if (!is_even || api.scatter == nullptr) return scatter(op.in, op.out, pieces(op, op.in_counts), root);
        return await_launch(api.scatter(op.in, op.out, bytes, ncclUint8, root, comm, stream.stream));
      default:
        if (!is_even || api.all_to_all == nullptr) {
          return exchange(op.in, pieces(op, op.in_counts), op.out, pieces(op, op.out_counts));
        }
        has_met.assign(size, true);
        return await_launch(api.all_to_all(op.in, op.out, bytes, ncclUint8, comm, stream.stream));
    }
  }

  absl::Status queue_point_to_point(absl::Span<const FlatOp> batch) {
    MESHCOMM_RETURN_IF_ERROR(meet_new_peers(batch));
    return in_group(batch.size(), [&](size_t index) {
      const FlatOp& op = batch[index];
      const Piece whole{0, op.bytes()};
      if (op.kind == OpKind::send) return send(op.in, whole, op.peer.value());
      return op.kind == OpKind::recv ? recv(op.out, whole, op.peer.value()) : ncclSuccess;
    });
  }

 private:
  static bool is_failure(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

  // The group is ended even after a failure, or it would swallow this thread's later calls.
  absl::Status in_group(size_t count, absl::FunctionRef<ncclResult_t(size_t)> call) {
    ncclResult_t result = api.group_start();
    if (is_failure(result)) return await_launch(result);
    for (size_t index = 0; index < count && !is_failure(result); ++index) result = call(index);
    const ncclResult_t ended = api.group_end();
    return await_launch(is_failure(result) ? result : ended);
  }

  // NCCL connects all the directions that a group has with a peer in one handshake, which breaks or hangs unless the
  // peer's group has the same. Batches need not be alike, so both sides first connect both, by empty messages.
  absl::Status meet_new_peers(absl::Span<const FlatOp> batch) {
    std::vector<int> peers;
    for (const FlatOp& op : batch) {
      const int peer = op.peer.value();
      if (!is_point_to_point(op.kind) || op.count == 0 || peer == rank || has_met[peer]) continue;
      has_met[peer] = true;
      peers.push_back(peer);
    }
    if (peers.empty()) return absl::OkStatus();
    return in_group(2 * peers.size(), [&](size_t index) {
      return index % 2 == 0 ? api.send(nullptr, 0, ncclUint8, peers[index / 2], comm, stream.stream)
                            : api.recv(nullptr, 0, ncclUint8, peers[index / 2], comm, stream.stream);
    });
  }

  // Both sides skip an empty piece.
  ncclResult_t send(const std::byte* in, Piece piece, int peer) {
    if (piece.bytes == 0) return ncclSuccess;
    return api.send(in + piece.offset, piece.bytes, ncclUint8, peer, comm, stream.stream);
  }
  ncclResult_t recv(std::byte* out, Piece piece, int peer) {
    if (piece.bytes == 0) return ncclSuccess;
    return api.recv(out + piece.offset, piece.bytes, ncclUint8, peer, comm, stream.stream);
  }

  Pieces pieces(const FlatOp& op, Dims counts) const {
    Pieces all(size);
    for (int64_t member = 0, offset = 0; member < size; offset += all[member++].bytes) {
      all[member] = {offset, (counts.empty() ? op.count : counts[member]) * size_of(op.dtype)};
    }
    return all;
  }

  // A buffer whose one piece is for, or from, `member`.
  Pieces only(int member, int64_t bytes) const {
    Pieces all(size);
    all[member].bytes = bytes;
    return all;
  }

  absl::Status exchange(const std::byte* in, const Pieces& sent, std::byte* out, const Pieces& received) {
    if (sent[rank].bytes > 0 && in + sent[rank].offset != out + received[rank].offset) {
      const BoxCopy own{out + received[rank].offset, in + sent[rank].offset, sent[rank].bytes};
      MESHCOMM_RETURN_IF_ERROR(cuda::launch_copies(gpu, {&own, 1}, stream.stream));
    }
    return in_group(2 * static_cast<size_t>(size), [&](size_t index) {
      const int peer = static_cast<int>(index / 2);
      if (peer == rank) return ncclSuccess;
      if (sent[peer].bytes > 0 && received[peer].bytes > 0) has_met[peer] = true;
      return index % 2 == 0 ? send(in, sent[peer], peer) : recv(out, received[peer], peer);
    });
  }

  absl::Status gather(const std::byte* in, std::byte* out, const Pieces& all, int root) {
    return exchange(in, only(root, all[rank].bytes), out, rank == root ? all : Pieces(size));
  }

  absl::Status scatter(const std::byte* in, std::byte* out, const Pieces& all, int root) {
    return exchange(in, rank == root ? all : Pieces(size), out, only(root, all[rank].bytes));
  }

  absl::Status all_gather(const std::byte* in, std::byte* out, const Pieces& all) {
    return in_group(size, [&](size_t index) {
      const int root = static_cast<int>(index);
      if (all[root].bytes == 0) return ncclSuccess;
      std::byte* const place = out + all[root].offset;
      return api.broadcast(root == rank ? in : place, place, all[root].bytes, ncclUint8, root, comm, stream.stream);
    });
  }

  absl::Status reduce_with_nccl(const FlatOp& op, Native native) {
    const size_t count = op.bytes() / native.scalar_bytes;
    if (op.kind == OpKind::all_reduce) {
      MESHCOMM_RETURN_IF_ERROR(
          await_launch(api.all_reduce(op.in, op.out, count, native.type, native.op, comm, stream.stream)));
    } else if (op.kind == OpKind::reduce) {
      MESHCOMM_RETURN_IF_ERROR(
          await_launch(api.reduce(op.in, op.out, count, native.type, native.op, op.peer.value(), comm, stream.stream)));
    } else if (op.in_counts.empty()) {
      MESHCOMM_RETURN_IF_ERROR(
          await_launch(api.reduce_scatter(op.in, op.out, count, native.type, native.op, comm, stream.stream)));
    } else {
      const Pieces all = pieces(op, op.in_counts);
      MESHCOMM_RETURN_IF_ERROR(in_group(size, [&](size_t index) {
        const int root = static_cast<int>(index);
        if (all[root].bytes == 0) return ncclSuccess;
        return api.reduce(op.in + all[root].offset, root == rank ? op.out : nullptr,
                          all[root].bytes / native.scalar_bytes, native.type, native.op, root, comm, stream.stream);
      }));
    }
    if (op.reduce != ReduceOp::avg || op.out == nullptr) return absl::OkStatus();
    return combine(op, op.out, 0, op.out, op.count);
  }

  // Reduces the members' inputs, which are `stride` bytes apart. With a stride of 0 there is only their sum to divide.
  absl::Status combine(const FlatOp& op, const std::byte* first, int64_t stride, std::byte* out, int64_t count) {
    cuda::ReduceArgs args;
    args.count = count;
    args.dtype = op.dtype;
    args.op = op.reduce;
    args.divisor = size;
    args.input_count = stride == 0 ? 1 : size;
    args.input_stride = stride;
    args.inputs[0] = first;
    args.output_count = 1;
    args.outputs[0] = out;
    return cuda::launch_reduction(gpu, args, stream.stream);
  }

  absl::Status reduce_with_our_kernel(const FlatOp& op) {
    const int64_t element = size_of(op.dtype);
    const bool scatters = op.kind == OpKind::reduce_scatter;
    const int64_t stride = slot_bytes(op, rank, size);
    Pieces all = pieces(op, op.in_counts);
    if (!scatters) {
      const int64_t bytes = op.count * element;
      for (int member = 0; member < size; ++member) {
        const int64_t offset = std::min(member * stride, bytes);
        all[member] = {offset, std::min(stride, bytes - offset)};
      }
    }
    const Piece own = all[rank];
    Pieces slots(size);
    for (int member = 0; member < size; ++member) slots[member] = {member * stride, own.bytes};
    MESHCOMM_RETURN_IF_ERROR(exchange(op.in, all, scratch, slots));

    std::byte* const result = scatters ? op.out : op.out != nullptr ? op.out + own.offset : scratch;
    MESHCOMM_RETURN_IF_ERROR(combine(op, scratch, stride, result, own.bytes / element));
    if (scatters) return absl::OkStatus();
    return op.kind == OpKind::reduce ? gather(result, op.out, all, op.peer.value()) : all_gather(result, op.out, all);
  }
};

}  // namespace

// The operations run one after another, so they share it.
int64_t scratch_bytes(absl::Span<const FlatOp> batch, int rank, int size) {
  int64_t most = 0;
  for (const FlatOp& op : batch) {
    if (!is_reduction(op.kind) || native_reduction(op.dtype, op.reduce)) continue;
    most = std::max(most, size * slot_bytes(op, rank, size));
  }
  return most;
}

absl::Status queue_batch(const LaunchSite& site, absl::Span<const FlatOp> batch) {
  Lowering lowering(site);
  bool has_point_to_point = false;
  for (const FlatOp& op : batch) {
    if (is_point_to_point(op.kind)) {
      has_point_to_point = true;
    } else {
      MESHCOMM_RETURN_IF_ERROR(lowering.queue_collective(op));
    }
  }
  return has_point_to_point ? lowering.queue_point_to_point(batch) : absl::OkStatus();
}

}  // namespace meshcomm::internal::nccl
