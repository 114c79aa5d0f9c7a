// How the shared-memory backend chooses to move bytes, by the processor, the distance and the call's size.
#include <cmath>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/backends/shm/copy_trial.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/backends/shm/shm_communicator.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/shape_math.h"
#include "tests/collectives/shm_costs.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::internal::shm {
namespace {

// Whatever this machine is, until the result ends.
auto pretend(bool far, bool gains_from_dirtied_lines = false) {
  const MemoryTraits traits = memory_traits;
  memory_traits.usable_cache_bytes = 32 << 20;
  memory_traits.own_cache_bytes = 1 << 20;
  memory_traits.gains_from_dirtied_lines = gains_from_dirtied_lines;
  memory_traits.gains_from_short_take_backs = false;
  memory_traits.far_nanoseconds = far ? -1 : INFINITY;
  return absl::MakeCleanup([traits] { memory_traits = traits; });
}

// A prefetch from a page that was never touched takes as long as a whole small call.
TEST_CASE("a member prefetches only the slots that it has written") {
  const auto restore = pretend(false);
  const int n = GENERATE(2, 5);
  const int64_t piece = GENERATE(256, 1536);  // Inline, and pipelined.
  constexpr int kCalls = 3 * kSlots, kCallsBeforeAUsedSlot = kCalls - kSlots + 1;
  for (const OpKind kind : {OpKind::scatter, OpKind::gather, OpKind::reduce}) {
    const std::vector<Cost> costs = costs_of(kCalls, kind, n, piece, false);
    const bool root_writes = kind == OpKind::scatter;
    const int64_t payload = root_writes ? (n - 1) * piece : piece;
    for (int rank = 0; rank < n; ++rank) {
      INFO(name_of(kind) << " of " << piece << " on rank " << rank << " of " << n);
      CHECK(costs[rank].bytes_prefetched == ((rank == 0) == root_writes ? kCallsBeforeAUsedSlot * payload : 0));
    }
  }
}

TEST_CASE("a writer takes back the slots of a short pipeline, each once, whether or not the root changes") {
  const bool far = GENERATE(false, true);
  const auto restore = pretend(far);
  const int roots = GENERATE(1, 2);
  const int chunks = GENERATE(1, 2, 3);
  const int64_t bytes = chunks * kSmallestChunkBytes;
  const auto prefetched_in = [&](int calls) {
    const std::vector<Cost> costs = costs_of_calls(2, kLine, false, [&](int, std::byte*, auto run) {
      std::vector<std::byte> plain(bytes);
      FlatOp op{.kind = OpKind::broadcast, .in = plain.data(), .out = plain.data(), .count = bytes};
      for (int call = 0; call < calls; ++call) {
        op.peer = GroupRank(call % roots);
        run(op);
      }
    });
    return costs[0].bytes_prefetched;
  };
  constexpr int kSettled = 4 * Distance::kCallsForEachSample, kCounted = 2 * kSlots;
  const int64_t taken_back = prefetched_in(kSettled + kCounted) - prefetched_in(kSettled);
  const int64_t written = kCounted / roots * bytes;
  CHECK(taken_back == (far || chunks > kTakesSlotsBackUpToSteps ? 0 : written));
}

TEST_CASE("a member prefetches no more of a slot than its own uneven piece") {
  const auto restore = pretend(false);
  const std::vector<Cost> costs = costs_of(kSlots, OpKind::gather, 3, 8000, false, {8000, 0, 640});
  CHECK(costs[1].bytes_prefetched == 0);
  CHECK(costs[2].bytes_prefetched == 640);
  CHECK(costs_of(kSlots, OpKind::scatter, 3, 4000, false, {4000, 0, 4000})[0].bytes_prefetched == 0);
}

TEST_CASE("a processor that gains from short take-backs prefetches no slot of over 4 KiB") {
  const auto restore = pretend(false);
  memory_traits.gains_from_short_take_backs = true;
  const int n = GENERATE(2, 5);
  CHECK(costs_of(kSlots, OpKind::broadcast, n, 4096, false)[0].bytes_prefetched == 4096);
  CHECK(costs_of(kSlots, OpKind::broadcast, n, 4097, false)[0].bytes_prefetched == 0);
}

TEST_CASE("short calls find how far their readers are, at no cost in steps") {
  const int n = GENERATE(2, 5);
  const bool far = GENERATE(false, true);
  const auto restore = pretend(far);
  constexpr int64_t kPiece = 4 << 10;
  constexpr int kCalls = 3 * Distance::kCallsForEachSample;
  const std::vector<Cost> costs = costs_of(kCalls, OpKind::broadcast, n, kPiece, false);
  for (const Cost& cost : costs) CHECK(cost.steps == kCalls);
  // A root that streams does not prefetch. It takes two samples to convince it.
  const int near_calls = far ? Distance::kCallsForEachSample + kSlots + 1 : kCalls;
  CHECK(costs[0].bytes_prefetched == (near_calls - kSlots + 1) * kPiece);
}

TEST_CASE("long calls find how far their readers are, whatever calls come between them") {
  const bool far = GENERATE(false, true);
  const OpKind between = GENERATE(OpKind::all_gather, OpKind::all_to_all);
  const bool is_uneven = GENERATE(false, true);
  const auto restore = pretend(far);
  constexpr int64_t kPiece = kSlotBytes;
  constexpr int kRounds = 8;
  const std::vector<int64_t> pieces(is_uneven ? 2 : 0, kPiece);
  const std::vector<Cost> costs = costs_of_calls(2, 4 * kPiece, false, [&](int, std::byte* in, auto run) {
    std::byte* const out = in + 2 * kPiece;
    const Dims in_counts = deals_pieces(between) ? Dims(pieces) : Dims();
    for (int round = 0; round < kRounds; ++round) {
      run({.kind = OpKind::reduce_scatter, .in = in, .out = out, .count = kPiece});
      run({.kind = between, .in = in, .out = out, .count = kPiece, .in_counts = in_counts, .out_counts = pieces});
    }
  });
  // A mapped call reads two pieces. After two samples, a far pair trades its reduce-scatters, which reads a third.
  INFO(name_of(between) << (is_uneven ? " with counts" : ""));
  for (const Cost& cost : costs) {
    CHECK(cost.bytes_read >= (4 * kRounds + (far ? kRounds - 2 : 0)) * kPiece);
    CHECK(cost.bytes_read <= (4 * kRounds + (far ? kRounds - 1 : 0)) * kPiece);
  }
}

TEST_CASE("a pair's scatter from arenas goes through the slots once its members are found far") {
  const int n = GENERATE(2, 3);
  const bool far = GENERATE(false, true);
  const auto restore = pretend(far);
  constexpr int64_t kPiece = 4 * kSlotBytes;
  constexpr int kCalls = 6;
  const std::vector<Cost> costs = costs_of_calls(n, (n + 1) * kPiece, false, [&](int rank, std::byte* out, auto run) {
    for (int call = 0; call < kCalls; ++call) {
      run({.kind = OpKind::scatter, .in = rank == 0 ? out + kPiece : nullptr, .out = out, .count = kPiece});
    }
  });
  // It takes two samples. Among more members, the root never copies the others' pieces.
  CHECK(costs[0].bytes_read == (kCalls + (far && n == 2 ? kCalls - 2 : 0)) * kPiece);
}

TEST_CASE("a sender streams its longer enclosed messages once it finds the receiver far") {
  const bool far = GENERATE(false, true);
  const int64_t bytes = GENERATE(kStreamedFarFromBytes - 1, kStreamedFarFromBytes, kEnclosedUpToBytes);
  const auto restore = pretend(far);
  constexpr int kCalls = 3 * Distance::kCallsForEachSample, kNearCalls = Distance::kCallsForEachSample + kSlots + 1;
  const std::vector<Cost> costs = costs_of_calls(2, bytes, false, [&](int rank, std::byte* buffer, auto run) {
    for (int call = 0; call < kCalls; ++call) {
      run(rank == 0 ? FlatOp{.kind = OpKind::send, .peer = GroupRank(1), .in = buffer, .count = bytes}
                    : FlatOp{.kind = OpKind::recv, .peer = GroupRank(0), .out = buffer, .count = bytes});
    }
  });
  for (const Cost& cost : costs) CHECK(cost.bytes_read == kCalls * bytes);
  CHECK(costs[0].bytes_streamed == (far && bytes >= kStreamedFarFromBytes ? (kCalls - kNearCalls) * bytes : 0));
}

TEST_CASE("a reader dirties a slot only where that gains, and never one that others read") {
  const bool gains = GENERATE(false, true);
  const auto restore = pretend(false, gains);
  for (const OpKind kind : {OpKind::broadcast, OpKind::scatter, OpKind::gather, OpKind::reduce, OpKind::all_gather}) {
    for (const int64_t piece :
         {kInlineUpToBytes, kInlineUpToBytes + 1, kMappedFromBytes, stays_with_reader_up_to_bytes()}) {
      INFO(name_of(kind) << " of " << piece);
      const bool is_long_reduce = kind == OpKind::reduce && piece == stays_with_reader_up_to_bytes();
      const bool dirties = gains && has_root(kind) && piece > kInlineUpToBytes && !is_long_reduce;
      const std::vector<Cost> costs = costs_of(1, kind, 2, piece, false);
      const int reader = is_from_root(kind) ? 1 : 0;
      CHECK(costs[reader].bytes_dirtied == (dirties ? piece : 0));
      CHECK(costs[1 - reader].bytes_dirtied == 0);
      for (const Cost& cost : costs_of(1, kind, 3, piece, false)) CHECK(cost.bytes_dirtied == 0);
    }
  }
}

TEST_CASE("a receiver dirties the messages that its sender did not stream") {
  const bool far = GENERATE(false, true);
  const int64_t bytes = kEnclosedUpToBytes + GENERATE(0, 1);
  const auto restore = pretend(far, true);
  constexpr int kCalls = 2 * Distance::kCallsForEachSample;
  const std::vector<Cost> costs = costs_of_calls(2, kLine, false, [&](int rank, std::byte*, auto run) {
    std::vector<std::byte> plain(bytes);
    for (int call = 0; call < kCalls; ++call) {
      run(rank == 0 ? FlatOp{.kind = OpKind::send, .peer = GroupRank(1), .in = plain.data(), .count = bytes}
                    : FlatOp{.kind = OpKind::recv, .peer = GroupRank(0), .out = plain.data(), .count = bytes});
    }
  });
  CHECK((costs[0].bytes_streamed > 0) == far);
  // A long message's offer goes before the sample that first finds the receiver far.
  const int misjudged = far && bytes > kEnclosedUpToBytes ? 1 : 0;
  CHECK(costs[1].bytes_dirtied + costs[0].bytes_streamed == (kCalls + misjudged) * bytes);
}

TEST_CASE("where read lines are slow to take back, a near pair copies twice what would stay with its reader") {
  const auto restore = pretend(false, true);
  const int64_t half_of_cache = GENERATE(256 << 10, 512 << 10);
  memory_traits.own_cache_bytes = 2 * half_of_cache;
  for (const OpKind kind : {OpKind::scatter, OpKind::reduce_scatter, OpKind::reduce}) {
    for (const int64_t piece : {half_of_cache, half_of_cache + 1}) {
      const std::vector<Cost> costs = costs_of_calls(2, 3 * piece, false, [&](int, std::byte* out, auto run) {
        run({.kind = kind, .in = out + piece, .out = out, .count = piece});
      });
      INFO(name_of(kind) << " of " << piece);
      CHECK((costs[0].steps == 2) == (piece > half_of_cache));
    }
  }
}

// What a receiver reads of a message to its arena, which follows some between plain buffers.
int64_t receivers_bytes(int64_t bytes, bool source_is_mapped, bool crowded, int plain_messages) {
  const auto costs = costs_of_calls(2, bytes, crowded, [&](int rank, std::byte* arena, auto run) {
    std::vector<std::byte> plain(bytes);
    for (int message = 0; message <= plain_messages; ++message) {
      const bool is_mapped = message == plain_messages && (rank == 1 || source_is_mapped);
      std::byte* const buffer = is_mapped ? arena : plain.data();
      run(rank == 0 ? FlatOp{.kind = OpKind::send, .peer = GroupRank(1), .in = buffer, .count = bytes}
                    : FlatOp{.kind = OpKind::recv, .peer = GroupRank(0), .out = buffer, .count = bytes});
    }
  });
  return costs[1].bytes_read - plain_messages * bytes;
}

TEST_CASE("a message of middling length goes without an answer, and then its receiver copies all of it") {
  const auto restore = pretend(false);
  constexpr int64_t kMiddling = kUnansweredUpToBytes, kLong = kMiddling + 2 * kLine;
  CHECK(receivers_bytes(kMiddling, true, true, 0) == kMiddling);
  CHECK(receivers_bytes(kMiddling, true, false, 0) == kMiddling / 2);
  CHECK(receivers_bytes(kLong, true, true, 0) == kLong / 2);
  // From plain memory, only in a series that has been piped. Otherwise the sender copies to the mapped target.
  CHECK(receivers_bytes(kMiddling, false, false, 0) == 0);
  CHECK(receivers_bytes(kMiddling, false, false, 2) == kMiddling);
  CHECK(receivers_bytes(kMiddling, false, false, 32) == 0);
  CHECK(receivers_bytes(kLong, false, false, 2) == 0);
}

TEST_CASE("where read lines are slow to take back, a message that would stay with its reader is piped") {
  const auto restore = pretend(false, true);
  const int64_t stays = stays_with_reader_up_to_bytes(), longer = stays + 2 * kLine;
  for (const bool source_is_mapped : {false, true}) CHECK(receivers_bytes(stays, source_is_mapped, false, 0) == stays);
  CHECK(receivers_bytes(longer, true, false, 0) == longer / 2);
  CHECK(receivers_bytes(stays, true, true, 0) == stays / 2);
}

TEST_CASE("where read lines are slow to take back, a longer message is piped once its receiver is found far") {
  const bool gains = GENERATE(false, true);
  const bool far = GENERATE(false, true);
  const auto restore = pretend(far, gains);
  const int64_t bytes = 2 * stays_with_reader_up_to_bytes();
  constexpr int kCalls = 5;
  const std::vector<Cost> costs = costs_of_calls(2, bytes, false, [&](int rank, std::byte* buffer, auto run) {
    for (int call = 0; call < kCalls; ++call) {
      run(rank == 0 ? FlatOp{.kind = OpKind::send, .peer = GroupRank(1), .in = buffer, .count = bytes}
                    : FlatOp{.kind = OpKind::recv, .peer = GroupRank(0), .out = buffer, .count = bytes});
    }
  });
  // It takes two samples.
  CHECK(costs[0].bytes_read + costs[1].bytes_read == (kCalls + (gains && far ? kCalls - 2 : 0)) * bytes);
}

TEST_CASE("a pair keeps to the quicker way, but tries two copies only where read lines are slow to take back") {
  const bool gains = GENERATE(false, true);
  const bool crowded = GENERATE(false, true);
  const bool streams = GENERATE(false, true);
  const auto restore = pretend(false, gains);
  if (streams) memory_traits.usable_cache_bytes = 0;
  constexpr int64_t kPiece = kMappedFromBytes;
  const int won_calls = GENERATE(0, 5);
  const absl::Cleanup unrig = [weight = std::exchange(CopyTrial::weight_of_one_copy, won_calls > 0 ? 1e12F : 0)] {
    CopyTrial::weight_of_one_copy = weight;
  };
  constexpr int kCalls = CopyTrial::kFirstCall + 2 * CopyTrial::kCallsEachWay + 5;
  for (const OpKind kind : {OpKind::broadcast, OpKind::all_gather, OpKind::all_to_all, OpKind::gather}) {
    const std::vector<Cost> costs = costs_of_calls(2, 4 * kPiece, crowded, [&](int, std::byte* in, auto run) {
      for (int call = 0; call < kCalls; ++call) {
        run({.kind = kind, .in = in, .out = kind == OpKind::broadcast ? in : in + 2 * kPiece, .count = kPiece});
      }
    });
    const int pieces = kind == OpKind::broadcast ? 1 : kind == OpKind::gather ? 2 : 4;
    const int second_copies =
        gains && !crowded && !streams ? (CopyTrial::kCallsEachWay + won_calls) * (has_root(kind) ? 1 : 2) : 0;
    INFO(name_of(kind));
    CHECK(costs[0].bytes_read + costs[1].bytes_read == (kCalls * pieces + second_copies) * kPiece);
  }
}

TEST_CASE("only a far pair tries two copies of what outgrows a core's own cache") {
  const bool far = GENERATE(false, true);
  const auto restore = pretend(far, true);
  const int64_t bytes = 2 * stays_with_reader_up_to_bytes() + 2 * kLine;
  constexpr int kSamples = 2, kCalls = kSamples + CopyTrial::kFirstCall + 2 * CopyTrial::kCallsEachWay;
  const std::vector<Cost> costs = costs_of_calls(2, bytes, false, [&](int, std::byte* buffer, auto run) {
    for (int call = 0; call < kCalls; ++call)
      run({.kind = OpKind::broadcast, .in = buffer, .out = buffer, .count = bytes});
  });
  CHECK(costs[0].bytes_read + costs[1].bytes_read == (kCalls + (far ? CopyTrial::kCallsEachWay : 0)) * bytes);
}

TEST_CASE("inputs are prefetched as cold only once they outgrow the cache, or are reduced from a far core's") {
  constexpr int64_t kBytes = 1 << 20;
  const bool far = GENERATE(false, true), outgrows = GENERATE(false, true), gains = GENERATE(false, true);
  const auto restore = pretend(far);
  memory_traits.gains_from_cold_prefetches = gains;
  memory_traits.gains_from_early_deals = false;
  if (outgrows) memory_traits.usable_cache_bytes = kBytes;
  // It takes two calls to find the distance.
  const auto in_third_call = [&](OpKind kind, bool in_arenas) {
    return costs_of(3, kind, 2, kBytes, in_arenas)[0].bytes_read_cold -
           costs_of(2, kind, 2, kBytes, in_arenas)[0].bytes_read_cold;
  };
  CHECK(in_third_call(OpKind::all_reduce, true) == (gains && (outgrows || far) ? kBytes : 0));
  // Half is dealt out, and then two halves are summed.
  CHECK(in_third_call(OpKind::all_reduce, false) == (gains && outgrows ? kBytes / 2 + kBytes : 0));
  // To a far reader it is streamed.
  CHECK(in_third_call(OpKind::broadcast, false) == (gains && outgrows && !far ? kBytes : 0));
}

// The first member's, on plain memory. It takes two calls to find the distance, so this is of the third.
Cost cost_of_all_reduce(int members, DType dtype, ReduceOp reduce, int64_t bytes) {
  const auto cost_in = [&](int calls) {
    return costs_of_calls(members, kLine, false, [&](int, std::byte*, auto run) {
      std::vector<std::byte> plain(bytes);
      FlatOp op{.kind = OpKind::all_reduce, .in = plain.data(), .out = plain.data(), .count = bytes / size_of(dtype)};
      op.dtype = dtype;
      op.reduce = reduce;
      for (int call = 0; call < calls; ++call) run(op);
    })[0];
  };
  const Cost before = cost_in(2), after = cost_in(3);
  return {.steps = after.steps - before.steps, .bytes_read = after.bytes_read - before.bytes_read};
}

TEST_CASE("a pair reduces a half each only if it is near, and its kernel converts") {
  const bool far = GENERATE(false, true), gains = GENERATE(false, true);
  const auto restore = pretend(far);
  memory_traits.gains_from_halved_conversions = gains;
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32, DType::int16}) {
    for (const ReduceOp reduce : {ReduceOp::sum, ReduceOp::max}) {
      INFO(dtype << " " << reduce);
      const bool is_16_bit_float = dtype == DType::bfloat16 || dtype == DType::float16;
      const bool is_halved = gains && !far && is_16_bit_float && reduce == ReduceOp::sum;
      const Cost cost = cost_of_all_reduce(2, dtype, reduce, kMappedFromBytes);
      CHECK(cost.steps == (is_halved ? 3 : 2));
      CHECK(cost.bytes_read == (is_halved ? 2 : 3) * kMappedFromBytes);
    }
  }
}

TEST_CASE("an all-reduce with a slow kernel is shared out unless it goes inline") {
  const int n = GENERATE(2, 5);
  const int64_t share = kInlineUpToBytes, bytes = n * share;
  for (const auto& [dtype, reduce] : {std::pair{DType::float8_e5m2, ReduceOp::sum},
                                      {DType::int32, ReduceOp::avg},
                                      {DType::complex64, ReduceOp::product}}) {
    INFO(dtype << " on " << n);
    CHECK(cost_of_all_reduce(n, dtype, reduce, kInlineUpToBytes).steps == 1);
    CHECK(cost_of_all_reduce(n, dtype, reduce, bytes).bytes_read == 3 * bytes - 2 * share);
    CHECK(cost_of_all_reduce(n, dtype, dtype == DType::float8_e5m2 ? ReduceOp::max : ReduceOp::sum, bytes).steps == 1);
  }
}

TEST_CASE("a slot with several readers is not demoted") {
  const auto restore = pretend(false);
  memory_traits.gains_from_demoted_payloads = true;
  const std::vector<Cost> costs = costs_of_calls(3, kLine, false, [](int, std::byte* buffer, auto run) {
    run({.kind = OpKind::broadcast, .in = buffer, .out = buffer, .count = kLine});
  });
  CHECK(costs[0].bytes_demoted == 0);
}

TEST_CASE("only a short payload is demoted, for one near reader with a core of its own") {
  const bool gains = GENERATE(false, true), crowded = GENERATE(false, true), far = GENERATE(false, true);
  const auto restore = pretend(far);
  memory_traits.gains_from_demoted_payloads = gains;
  for (const OpKind kind : {OpKind::broadcast, OpKind::all_reduce, OpKind::send}) {
    const int64_t longest = kind == OpKind::all_reduce ? kDemotedTrayUpToBytes : kDemotedUpToBytes;
    for (const int64_t bytes : {kBesideNumberBytes, kLine, longest, longest + 1}) {
      constexpr int kCalls = 2 * Distance::kCallsForEachSample;  // It takes two samples to find a reader far.
      const Cost cost = costs_of_calls(2, bytes, crowded, [&](int rank, std::byte* buffer, auto run) {
        FlatOp op{.kind = kind, .in = buffer, .out = buffer, .count = bytes};
        if (kind == OpKind::send && rank == 0) op.peer = GroupRank(1);
        if (kind == OpKind::send && rank == 1) op.kind = OpKind::recv;
        for (int call = 0; call < kCalls; ++call) run(op);
      })[0];
      const bool demotes = gains && !crowded && bytes >= kLine && bytes <= longest;
      INFO(name_of(kind) << " of " << bytes);
      CHECK((cost.bytes_streamed > 0) == (far && kind != OpKind::all_reduce && bytes >= kStreamedFarFromBytes));
      CHECK(cost.bytes_demoted == (demotes ? kCalls * bytes - cost.bytes_streamed : 0));
    }
  }
}

TEST_CASE("a pair streams once a call outgrows the cache, but for an all_gather's own piece up to twice that") {
  constexpr int64_t kPiece = 1 << 20;
  const bool gains = GENERATE(false, true);
  const auto restore = pretend(false);
  for (const OpKind kind : {OpKind::all_gather, OpKind::all_to_all}) {
    for (const bool in_arenas : {false, true}) {
      const auto streamed_with = [&](int64_t cache_bytes) {
        memory_traits = {
            .usable_cache_bytes = cache_bytes, .gains_from_cached_own_pieces = gains, .far_nanoseconds = INFINITY};
        return cost_of(kind, 2, kPiece, in_arenas).bytes_streamed;
      };
      const int64_t footprint = (kind == OpKind::all_gather ? 6 : 8) * kPiece;
      const int64_t in_between = gains && kind == OpKind::all_gather ? kPiece : 2 * kPiece;
      INFO(name_of(kind) << (in_arenas ? " in arenas" : ""));
      CHECK(streamed_with(footprint) == 0);
      CHECK(streamed_with(footprint - 1) == in_between);
      CHECK(streamed_with(footprint / 2) == in_between);
      CHECK(streamed_with(footprint / 2 - 1) == 2 * kPiece);
    }
  }
}

}  // namespace
}  // namespace meshcomm::internal::shm
