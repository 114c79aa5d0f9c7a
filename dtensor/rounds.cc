#include "meshcomm/dtensor/rounds.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace meshcomm::internal {
namespace {

int64_t scratch_per_element(const Fetch& fetch, DType target) {
  return size_of(fetch.dtype) * (fetch.folds.empty() ? 1 : 2) + (target == fetch.dtype ? 0 : size_of(target));
}

}  // namespace

std::string encode_requests(const std::vector<Request>& requests) {
  Encoder encoder;
  encoder.number(requests.size());
  for (const Request& request : requests) {
    encoder.number(request.round).number(request.piece).number(static_cast<uint64_t>(request.dtype));
    encode_shape(encoder, request.block.offset);
    encode_shape(encoder, request.block.size);
  }
  return encoder.take();
}

std::vector<Request> decode_requests(const std::string& bytes) {
  Decoder decoder(bytes);
  std::vector<Request> requests(decoder.number(bytes.size()));
  for (Request& request : requests) {
    request.round = static_cast<int>(decoder.number());
    request.piece = static_cast<int>(decoder.number());
    request.dtype = static_cast<DType>(decoder.number());
    request.block = {decode_shape(decoder), decode_shape(decoder)};
  }
  return requests;
}

bool is_local_copy(const Fetch& fetch, const Inventory& inventory, int self) {
  return fetch.folds.empty() && fetch.holders[0].member == self &&
         fetch.dtype == inventory.pieces[fetch.piece].tensor.dtype();
}

DType travelling_dtype(DType source, DType target, bool is_term) {
  return !is_term && size_of(target) <= size_of(source) ? target : source;
}

int64_t pair_budget(int64_t scratch_bytes, int pairs) { return round_budget(scratch_bytes) / std::max(pairs, 1); }

absl::StatusOr<Schedule> schedule_fetches(const Inventory& inventory, const Shopping& shopping, int self,
                                          const std::vector<int64_t>& budgets) {
  struct Progress {
    int round = 0;
    int64_t used = 0;
  };
  std::map<int, Progress> progress;  // By holder.
  Schedule schedule;
  for (const Fetch& fetch : shopping.fetches) {
    if (is_local_copy(fetch, inventory, self)) continue;
    const DType target = inventory.pieces[fetch.piece].tensor.dtype();
    const int64_t each = scratch_per_element(fetch, target);
    int64_t budget = budgets[self];
    for (const Holder& holder : fetch.holders) budget = std::min(budget, budgets[holder.member]);
    if (budget < each + kChunkSlack) {
      return absl::InvalidArgumentError(absl::StrCat(
          "TransferOptions::scratch_bytes is too small, here or on a rank that sends here. Allow at least ",
          2 * (each + kChunkSlack), " bytes for each peer in each direction."));
    }
    for (Extent& block : split(fetch.block, (budget - kChunkSlack) / each)) {
      const int64_t cost = block.numel() * each + kChunkSlack;
      Chunk chunk{&fetch, std::move(block), 0, {}};
      for (const Holder& holder : fetch.holders) {
        const Progress& pair = progress[holder.member];
        chunk.round = std::max(chunk.round, pair.used + cost <= budget ? pair.round : pair.round + 1);
      }
      for (const Holder& holder : fetch.holders) {
        Progress& pair = progress[holder.member];
        pair = {chunk.round, (pair.round == chunk.round ? pair.used : 0) + cost};
        std::vector<Request>& requests = schedule.requests[holder.member];
        chunk.requests.push_back(static_cast<int>(requests.size()));
        requests.push_back(
            {chunk.round, holder.piece, chunk.block, travelling_dtype(fetch.dtype, target, !fetch.folds.empty())});
      }
      schedule.chunks.push_back(std::move(chunk));
    }
  }
  return schedule;
}

}  // namespace meshcomm::internal
