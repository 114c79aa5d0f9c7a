#include "model.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace gpt2 {

using namespace meshcomm;

// ---- Loading: say where each weight goes, and let checkpoint::load fill in this rank's part.

absl::StatusOr<Model> Model::load(const DeviceMesh& mesh, const std::filesystem::path& directory,
                                  const Config& config) {
  Model model;
  model.config_ = config;
  MESHCOMM_ASSIGN_OR_RETURN(model.tp_mesh_, mesh.slice({"tp"}));
  MESHCOMM_ASSIGN_OR_RETURN(model.tp_, mesh.group("tp"));
  MESHCOMM_ASSIGN_OR_RETURN(model.stages_, mesh.group("pp"));
  MESHCOMM_RETURN_IF_ERROR(model.load_weights(directory));
  MESHCOMM_RETURN_IF_ERROR(model.make_buffers());
  return model;
}

absl::Status Model::load_weights(const std::filesystem::path& directory) {
  MESHCOMM_ASSIGN_OR_RETURN(const StateDict stored, checkpoint::describe(directory));
  const std::string root = stored.contains("transformer.wte.weight") ? "transformer." : "";

  // The local part of a meta DTensor is a handle that has no storage yet, and sees what the load gives it.
  StateDict state;
  absl::Status status;
  const auto weight = [&](const std::string& name, Dims shape, const Placement& placement = Replicate{}) {
    const absl::StatusOr<DTensor> tensor = DTensor::meta(tp_mesh_, {placement}, shape, DType::float32);
    status.Update(tensor.status());
    return tensor.ok() ? *std::get<DTensor>(state.emplace(name, *tensor).first->second).to_local() : Tensor();
  };

  // Each half of a layer is a pair of matrices. The first is split by its outputs and the second by its inputs, so
  // nothing is exchanged between them.
  const int64_t width = config_.width;
  const auto column_parallel = [&](const std::string& name, int64_t outputs, const Shard& split) {
    return Affine{weight(name + ".weight", {width, outputs}, split), weight(name + ".bias", {outputs}, split)};
  };
  const auto row_parallel = [&](const std::string& name, int64_t inputs, const Shard& split) {
    return Affine{weight(name + ".weight", {inputs, width}, split), weight(name + ".bias", {width})};
  };
  const auto norm = [&](const std::string& name) {
    return Affine{weight(name + ".weight", {width}), weight(name + ".bias", {width})};
  };

  // `segments` splits Q, K and V each on its own, and `block` keeps heads whole: 12 on 5 ranks are 3, 3, 3, 3 and 0.
  const int64_t head_size = width / config_.heads;
  const Shard heads_of_qkv = {.dim = -1, .block = head_size, .segments = {width, width, width}};
  const Shard heads = {.dim = 0, .block = head_size};
  for (int64_t index = 0; index < config_.layers; ++index) {
    if (index * stages_.size() / config_.layers != stages_.rank().value()) continue;
    const std::string layer = absl::StrCat(root, "h.", index, ".");
    layers_.push_back({.attention_norm = norm(layer + "ln_1"),
                       .qkv = column_parallel(layer + "attn.c_attn", 3 * width, heads_of_qkv),
                       .attention_out = row_parallel(layer + "attn.c_proj", width, heads),
                       .mlp_norm = norm(layer + "ln_2"),
                       .mlp_in = column_parallel(layer + "mlp.c_fc", config_.mlp_width, Shard{-1}),
                       .mlp_out = row_parallel(layer + "mlp.c_proj", config_.mlp_width, Shard{0}),
                       .cache = {}});
  }
  if (is_first_stage()) {
    token_embeddings_ = weight(root + "wte.weight", {config_.vocabulary, width}, Shard{0});
    position_embeddings_ = weight(root + "wpe.weight", {config_.positions, width});
  }
  if (is_last_stage()) {
    final_norm_ = norm(root + "ln_f");
    output_embeddings_ =
        weight(config_.tied ? root + "wte.weight" : "lm_head.weight", {config_.vocabulary, width}, Shard{0});
  }
  MESHCOMM_RETURN_IF_ERROR(status);
  return checkpoint::load(tp_mesh_.world().group(), directory, state, {.cast = true}).status();
}

absl::Status Model::make_buffers() {
  // A Layout says which part a rank has, with no tensor at hand.
  const auto my_part = [&](int64_t length) -> Box {
    const std::vector<Box> boxes =
        Layout::create(tp_mesh_.grid(), {Shard{0}}, {length})->boxes(tp_mesh_.world().rank());
    return boxes.empty() ? Box{{length}, {0}, {0}} : boxes[0];
  };
  my_heads_ = my_part(config_.heads).size[0];
  my_mlp_width_ = my_part(config_.mlp_width).size[0];
  my_first_token_ = my_part(config_.vocabulary).offset[0];

  const Shape cache_shape = {my_heads_, config_.positions, config_.width / config_.heads};
  for (Layer& layer : layers_) {
    MESHCOMM_ASSIGN_OR_RETURN(layer.cache.keys, Tensor::empty(cache_shape, DType::float32));
    MESHCOMM_ASSIGN_OR_RETURN(layer.cache.values, Tensor::empty(cache_shape, DType::float32));
    MESHCOMM_ASSIGN_OR_RETURN(layer.cache.scores, Tensor::empty({config_.positions}, DType::float32));
  }
  MESHCOMM_ASSIGN_OR_RETURN(logits_, Tensor::empty(my_part(config_.vocabulary).size, DType::float32));
  MESHCOMM_ASSIGN_OR_RETURN(my_best_, Tensor::empty({1, 2}, DType::float64));
  MESHCOMM_ASSIGN_OR_RETURN(all_best_, Tensor::empty({tp_.size(), 2}, DType::float64));
  MESHCOMM_ASSIGN_OR_RETURN(token_, Tensor::empty({}, DType::int32));
  return absl::OkStatus();
}

absl::StatusOr<Model::Pass> Model::make_pass(int64_t tokens) const {
  const int64_t width = config_.width, my_width = my_heads_ * (width / config_.heads);
  const auto rows_of = [&](int64_t columns) { return tp_mesh_.world().empty({tokens, columns}, DType::float32); };
  Pass pass;
  MESHCOMM_ASSIGN_OR_RETURN(pass.hidden, rows_of(width));
  MESHCOMM_ASSIGN_OR_RETURN(pass.normed, rows_of(width));
  MESHCOMM_ASSIGN_OR_RETURN(pass.qkv, rows_of(3 * my_width));
  MESHCOMM_ASSIGN_OR_RETURN(pass.attended, rows_of(my_width));
  MESHCOMM_ASSIGN_OR_RETURN(pass.mlp, rows_of(my_mlp_width_));
  MESHCOMM_ASSIGN_OR_RETURN(pass.my_term, rows_of(width));
  MESHCOMM_ASSIGN_OR_RETURN(pass.sum, rows_of(width));
  MESHCOMM_ASSIGN_OR_RETURN(pass.partial, DTensor::from_local(pass.my_term, tp_mesh_, {Partial{}}, {tokens, width}));
  MESHCOMM_ASSIGN_OR_RETURN(pass.whole, DTensor::from_local(pass.sum, tp_mesh_, {Replicate{}}, {tokens, width}));
  return pass;
}

// ---- Generating: the prompt in one pass, and then one pass for each new token.

absl::Status Model::generate(std::span<const int> prompt, int count, absl::FunctionRef<void(int)> on_token) {
  if (prompt.empty() || std::ssize(prompt) + count > config_.positions) {
    return absl::InvalidArgumentError(absl::StrCat("the prompt has ", prompt.size(), " tokens and ", count,
                                                   " more were asked for, but the model reads from 1 to ",
                                                   config_.positions, "."));
  }
  for (const int token : prompt) {
    if (token >= 0 && token < config_.vocabulary) continue;
    return absl::InvalidArgumentError(absl::StrCat("the prompt has token ", token, ", which the model lacks."));
  }
  MESHCOMM_ASSIGN_OR_RETURN(const Pass prefill, make_pass(std::ssize(prompt)));
  MESHCOMM_ASSIGN_OR_RETURN(const Pass step, make_pass(1));
  // The first copy between two layouts makes the plan that later ones reuse.
  MESHCOMM_RETURN_IF_ERROR(step.whole.copy_from(step.partial));

  int token = 0;
  for (int made = 0; made < count; ++made) {
    MESHCOMM_ASSIGN_OR_RETURN(token, made == 0 ? next_token(prompt, 0, prefill)
                                               : next_token({&token, 1}, std::ssize(prompt) + made - 1, step));
    on_token(token);
    if (token == config_.end_of_text) break;
  }
  return absl::OkStatus();
}

absl::StatusOr<int> Model::next_token(std::span<const int> tokens, int64_t position, const Pass& pass) {
  const int stage = stages_.rank().value();
  MESHCOMM_RETURN_IF_ERROR(is_first_stage() ? embed(tokens, position, pass)
                                            : timed([&] { return stages_.recv(pass.hidden, GroupRank(stage - 1)); }));
  for (const Layer& layer : layers_) MESHCOMM_RETURN_IF_ERROR(run_layer(layer, position, pass));
  MESHCOMM_RETURN_IF_ERROR(is_last_stage() ? choose_token(pass)
                                           : timed([&] { return stages_.send(pass.hidden, GroupRank(stage + 1)); }));
  MESHCOMM_RETURN_IF_ERROR(timed([&] { return stages_.broadcast(token_, GroupRank(stages_.size() - 1)); }));
  return *static_cast<const int32_t*>(token_.data());
}

// One rank has a token's embedding and the others give zeros, which makes it a Partial sum too.
absl::Status Model::embed(std::span<const int> tokens, int64_t position, const Pass& pass) {
  std::fill_n(row(pass.my_term, 0), pass.my_term.numel(), 0.0F);
  for (int64_t at = 0; at < std::ssize(tokens); ++at) {
    if (const int64_t mine = tokens[at] - my_first_token_; mine >= 0 && mine < token_embeddings_.shape()[0]) {
      std::copy_n(row(token_embeddings_, mine), config_.width, row(pass.my_term, at));
    }
  }
  MESHCOMM_RETURN_IF_ERROR(timed([&] { return pass.whole.copy_from(pass.partial); }));
  std::copy_n(row(position_embeddings_, position), pass.hidden.numel(), row(pass.hidden, 0));
  add(pass.sum, pass.hidden);
  return absl::OkStatus();
}

absl::Status Model::run_layer(const Layer& layer, int64_t position, const Pass& pass) {
  layer_norm(pass.hidden, layer.attention_norm, config_.epsilon, pass.normed);
  multiply(pass.normed, layer.qkv.weight, pass.qkv);
  add(layer.qkv.bias, pass.qkv);
  attend(pass.qkv, position, layer.cache, pass.attended);
  MESHCOMM_RETURN_IF_ERROR(add_row_parallel(pass.attended, layer.attention_out, pass));

  layer_norm(pass.hidden, layer.mlp_norm, config_.epsilon, pass.normed);
  multiply(pass.normed, layer.mlp_in.weight, pass.mlp);
  add(layer.mlp_in.bias, pass.mlp);
  gelu(pass.mlp);
  return add_row_parallel(pass.mlp, layer.mlp_out, pass);
}

// Each rank's rows give one term of the product. Copying Partial to Replicate adds them up, by an all-reduce.
absl::Status Model::add_row_parallel(const Tensor& in, const Affine& affine, const Pass& pass) {
  multiply(in, affine.weight, pass.my_term);
  MESHCOMM_RETURN_IF_ERROR(timed([&] { return pass.whole.copy_from(pass.partial); }));
  add(affine.bias, pass.sum);
  add(pass.sum, pass.hidden);
  return absl::OkStatus();
}

// The logits stay where they are, and only each rank's best travels. Of equals, the lowest token wins.
absl::Status Model::choose_token(const Pass& pass) {
  layer_norm(pass.hidden, final_norm_, config_.epsilon, pass.normed);
  score_last_row(pass.normed, output_embeddings_, logits_);
  using Candidate = std::array<double, 2>;
  const float* const logits = row(logits_, 0);
  const int64_t best = std::max_element(logits, logits + logits_.numel()) - logits;
  *static_cast<Candidate*>(my_best_.data()) = {logits_.numel() > 0 ? logits[best] : -HUGE_VAL,
                                               static_cast<double>(my_first_token_ + best)};
  MESHCOMM_RETURN_IF_ERROR(timed([&] { return tp_.all_gather(my_best_, all_best_); }));
  const auto* const all = static_cast<const Candidate*>(all_best_.data());
  const auto by_logit = [](const Candidate& a, const Candidate& b) { return a[0] < b[0]; };
  *static_cast<int32_t*>(token_.data()) = static_cast<int32_t>((*std::max_element(all, all + tp_.size(), by_logit))[1]);
  return absl::OkStatus();
}

absl::Status Model::timed(absl::FunctionRef<absl::Status()> communication) {
  const auto start = std::chrono::steady_clock::now();
  absl::Status status = communication();
  communication_time_ += absl::FromChrono(std::chrono::steady_clock::now() - start);
  return status;
}

}  // namespace gpt2
