// Weight sync from training to inference, as one Transfer and as it is done without one.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "bench/reshard/measurements.h"

namespace meshcomm::bench {
namespace {

constexpr int kTrainers = 4;

struct Weight {
  std::string name;
  Shape shape;
  Placement inference;  // Training shards every weight along dim 0.
};

// As Megatron splits them. GPT-2 stores a linear layer as [inputs, outputs].
std::vector<Weight> gpt2_weights() {
  constexpr int64_t kWidth = 768;
  const std::vector<int64_t> qkv(3, kWidth);
  std::vector<Weight> weights = {{"wte", {50257, kWidth}, Shard{0}}, {"wpe", {1024, kWidth}, Replicate{}}};
  const auto add_layer = [&](const std::string& name, Shape shape, Placement matrix, Placement bias) {
    weights.push_back({name + ".bias", {shape.back()}, std::move(bias)});
    weights.push_back({name + ".weight", std::move(shape), std::move(matrix)});
  };
  for (int block = 0; block < 12; ++block) {
    const std::string prefix = absl::StrCat("h.", block, ".");
    add_layer(prefix + "ln_1", {kWidth}, Replicate{}, Replicate{});
    add_layer(prefix + "attn.c_attn", {kWidth, 3 * kWidth}, Shard{.dim = 1, .segments = qkv}, Shard{.segments = qkv});
    add_layer(prefix + "attn.c_proj", {kWidth, kWidth}, Shard{0}, Replicate{});
    add_layer(prefix + "ln_2", {kWidth}, Replicate{}, Replicate{});
    add_layer(prefix + "mlp.c_fc", {kWidth, 4 * kWidth}, Shard{1}, Shard{0});
    add_layer(prefix + "mlp.c_proj", {4 * kWidth, kWidth}, Shard{0}, Replicate{});
  }
  add_layer("ln_f", {kWidth}, Replicate{}, Replicate{});
  return weights;
}

absl::StatusOr<Tensor> block_of(Tensor tensor, Dims offset, Dims size) {
  for (int dim = 0; dim < std::ssize(size); ++dim) {
    MESHCOMM_ASSIGN_OR_RETURN(tensor, tensor.narrow(dim, offset[dim], size[dim]));
  }
  return tensor;
}

// What this rank's part of a weight of one or two dims should be.
absl::StatusOr<std::vector<float>> expected_values(const DTensor& tensor, int64_t seed) {
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor local, tensor.to_local());
  std::vector<float> values(local.numel());
  for (const Box& box : tensor.layout().boxes(tensor.mesh().world().rank())) {
    const bool is_matrix = box.size.size() == 2;
    for (int64_t row = 0; row < (is_matrix ? box.size[0] : 1); ++row) {
      const int64_t in_whole = (is_matrix ? box.offset[0] + row : 0) * tensor.shape().back() + box.offset.back();
      const int64_t in_local =
          (is_matrix ? box.local_offset[0] + row : 0) * local.shape().back() + box.local_offset.back();
      for (int64_t at = 0; at < box.size.back(); ++at) {
        values[in_local + at] = static_cast<float>((in_whole + at + seed * 7919) % 16'777'213);
      }
    }
  }
  return values;
}

class Sync {
 public:
  explicit Sync(World world) : world_(std::move(world)), trains_(world_.rank().value() < kTrainers) {}

  absl::Status set_up() {
    const auto ranks = [](std::vector<int> values) { return std::vector<GlobalRank>(values.begin(), values.end()); };
    MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh,
                              trains_ ? DeviceMesh::create(world_, {{"fsdp", 4}}, ranks({0, 1, 2, 3}))
                                      : DeviceMesh::create(world_, {{"tp", 2}}, ranks({4, 5})));
    if (!trains_ || world_.rank() == GlobalRank(0)) {
      MESHCOMM_ASSIGN_OR_RETURN(bridge_, world_.new_group(ranks({0, 4, 5})));
    }
    for (const Weight& weight : gpt2_weights()) {
      const Placement placement = trains_ ? Shard{0} : weight.inference;
      MESHCOMM_ASSIGN_OR_RETURN(state_[weight.name], DTensor::empty(mesh, {placement}, weight.shape, DType::float32));
    }
    if (!trains_) {
      MESHCOMM_ASSIGN_OR_RETURN(landing_, world_.empty(gpt2_weights()[0].shape, DType::float32));
      MESHCOMM_ASSIGN_OR_RETURN(landing_, landing_.reshape({-1}));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Transfer> plan() {
    StateDict none;
    return Transfer::create(world_.group(), trains_ ? state_ : none, trains_ ? none : state_);
  }

  absl::Status gather_and_broadcast() const {
    for (const auto& [name, entry] : state_) {
      const auto& weight = std::get<DTensor>(entry);
      if (trains_) {
        MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, weight.full_tensor());
        if (world_.rank() == GlobalRank(0)) MESHCOMM_RETURN_IF_ERROR(bridge_.broadcast(whole, GlobalRank(0)));
        continue;
      }
      const int64_t rows = weight.shape().size() == 2 ? weight.shape()[0] : 1;
      MESHCOMM_ASSIGN_OR_RETURN(Tensor whole, landing_.narrow(0, 0, rows * weight.shape().back()));
      MESHCOMM_ASSIGN_OR_RETURN(whole, whole.reshape(weight.shape()));
      MESHCOMM_RETURN_IF_ERROR(bridge_.broadcast(whole, GlobalRank(0)));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor local, weight.to_local());
      for (const Box& box : weight.layout().boxes(world_.rank())) {
        MESHCOMM_ASSIGN_OR_RETURN(const Tensor from, block_of(whole, box.offset, box.size));
        MESHCOMM_ASSIGN_OR_RETURN(const Tensor to, block_of(local, box.local_offset, box.size));
        MESHCOMM_RETURN_IF_ERROR(to.copy_from(from));
      }
    }
    return absl::OkStatus();
  }

  // Gives the trainers new values, runs `method`, and checks what the others then have.
  template <typename Method>
  absl::Status check(const Method& method) {
    if (!trains_) MESHCOMM_RETURN_IF_ERROR(method());
    for (const auto& [name, entry] : state_) {
      const auto& weight = std::get<DTensor>(entry);
      MESHCOMM_ASSIGN_OR_RETURN(std::vector<float> values, expected_values(weight, ++seed_));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor local, weight.to_local());
      if (trains_) {
        MESHCOMM_ASSIGN_OR_RETURN(const Tensor fresh, Tensor::from_vector(std::move(values), local.shape()));
        MESHCOMM_RETURN_IF_ERROR(local.copy_from(fresh));
      } else if (local.to_vector<float>().value_or(std::vector<float>()) != values) {
        return absl::DataLossError(name + " arrived with wrong values.");
      }
    }
    return trains_ ? method() : absl::OkStatus();
  }

 private:
  const World world_;
  const bool trains_;
  ProcessGroup bridge_;  // The first trainer and the inference ranks.
  StateDict state_;
  Tensor landing_;  // Room for the largest weight.
  int64_t seed_ = 0;
};

}  // namespace

absl::Status time_model(int rounds) {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env());
  if (world.size() != 6) return absl::InvalidArgumentError("this needs 6 ranks: meshcomm run -n 6 reshard_perf model");
  Sync sync(world);
  MESHCOMM_RETURN_IF_ERROR(sync.set_up());
  absl::StatusOr<Transfer> transfer;
  MESHCOMM_ASSIGN_OR_RETURN(const double planning,
                            time_on_all(world, [&] { return (transfer = sync.plan()).status(); }));
  const auto direct = [&] { return transfer->run(); };
  const auto through_full = [&] { return sync.gather_and_broadcast(); };
  MESHCOMM_RETURN_IF_ERROR(sync.check(direct));
  MESHCOMM_RETURN_IF_ERROR(sync.check(through_full));

  std::vector<double> ours, theirs;
  for (int round = 0; round < rounds; ++round) {
    MESHCOMM_ASSIGN_OR_RETURN(ours.emplace_back(), time_on_all(world, direct));
    MESHCOMM_ASSIGN_OR_RETURN(theirs.emplace_back(), time_on_all(world, through_full));
  }
  if (world.rank() == GlobalRank(kTrainers)) {
    absl::PrintF("Transfer::create            %8.1f ms\n", planning * 1e3);
    absl::PrintF("Transfer::run               %8.1f ms, %.0f MB to each inference rank\n", median(ours) * 1e3,
                 static_cast<double>(transfer->bytes_received()) / 1e6);
    absl::PrintF("full_tensor, then broadcast %8.1f ms, %.1f times as long\n", median(theirs) * 1e3,
                 median(theirs) / median(ours));
  }
  return world.close();
}

}  // namespace meshcomm::bench
