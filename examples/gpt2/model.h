// GPT-2 on a pp x tp mesh. Each pipeline stage has a run of layers. Within a stage, each rank has some of the heads,
// of the MLP's columns and of the vocabulary.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "arithmetic.h"
#include "model_files.h"

namespace gpt2 {

class Model {
 public:
  // Both calls are collective over the world, which the mesh fills. Each rank reads only its own shards.
  static absl::StatusOr<Model> load(const meshcomm::DeviceMesh& mesh, const std::filesystem::path& directory,
                                    const Config& config);

  // Continues `prompt` with the likeliest token, `count` times or until the text ends, and tells `on_token` of each on
  // every rank. After the first token, nothing is allocated.
  absl::Status generate(std::span<const int> prompt, int count, absl::FunctionRef<void(int token)> on_token);

  // This rank's time in communication calls so far, which includes waiting for its peers.
  absl::Duration communication_time() const { return communication_time_; }

 private:
  struct Layer {
    Affine attention_norm, qkv, attention_out, mlp_norm, mlp_in, mlp_out;
    KvCache cache;
  };

  // The buffers of one forward pass, with a row for each of its tokens.
  struct Pass {
    Tensor hidden, normed, qkv, attended, mlp;
    meshcomm::DTensor partial, whole;  // A row-parallel product, as Partial and as Replicate.
    Tensor my_term, sum;               // The local tensors of those two.
  };

  absl::Status load_weights(const std::filesystem::path& directory);
  absl::Status make_buffers();
  absl::StatusOr<Pass> make_pass(int64_t tokens) const;

  absl::StatusOr<int> next_token(std::span<const int> tokens, int64_t position, const Pass& pass);
  absl::Status embed(std::span<const int> tokens, int64_t position, const Pass& pass);
  absl::Status run_layer(const Layer& layer, int64_t position, const Pass& pass);
  absl::Status add_row_parallel(const Tensor& in, const Affine& affine, const Pass& pass);
  absl::Status choose_token(const Pass& pass);
  absl::Status timed(absl::FunctionRef<absl::Status()> communication);

  bool is_first_stage() const { return stages_.rank().value() == 0; }
  bool is_last_stage() const { return stages_.rank().value() == stages_.size() - 1; }

  Config config_ = {};
  meshcomm::DeviceMesh tp_mesh_;
  meshcomm::ProcessGroup stages_, tp_;

  int64_t my_heads_ = 0, my_mlp_width_ = 0, my_first_token_ = 0;
  Tensor token_embeddings_, position_embeddings_;  // On the first stage.
  std::vector<Layer> layers_;
  Affine final_norm_;  // On the last stage, as are the next four.
  Tensor output_embeddings_, logits_;
  Tensor my_best_, all_best_;  // A logit and its token, as float64; and those of every tp rank.
  Tensor token_;
  absl::Duration communication_time_;
};

}  // namespace gpt2
