// GPT-2's byte-level BPE. Text is cut into words; each byte of a word starts as a token, and neighbours are then
// merged, the pair that was learnt earliest first.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "model_files.h"

namespace gpt2 {

class Tokenizer {
 public:
  static absl::StatusOr<Tokenizer> load(const std::filesystem::path& directory);

  // Any bytes will do, UTF-8 or not. "<|endoftext|>" is the token of that name.
  absl::StatusOr<std::vector<int>> encode(std::string_view text) const;
  // The token's bytes, which may be part of a character. Empty for an id that the vocabulary lacks.
  std::string_view decode(int token) const;

 private:
  struct Merge {
    int order, token;
  };
  void encode_word(std::string_view word, std::vector<int>& tokens) const;

  std::array<int, 256> token_of_byte_ = {};
  int end_of_text_ = 0;
  absl::flat_hash_map<std::pair<int, int>, Merge> merges_;
  absl::flat_hash_map<int, std::string> bytes_of_token_;
};

}  // namespace gpt2
