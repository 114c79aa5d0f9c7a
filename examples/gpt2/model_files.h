// The files of a Hugging Face directory other than the weights, which meshcomm reads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gpt2 {

struct Config {
  int64_t layers, heads, width, mlp_width, positions, vocabulary;
  float epsilon;
  int end_of_text;
  bool tied;  // The embeddings also score the next token.
};

// Both are in the tokenizer's alphabet, which has a printable character for each byte.
struct Vocabulary {
  std::map<std::string, int> ids;
  std::vector<std::string> merges;  // "left right", the earliest first.
};

absl::StatusOr<Config> read_config(const std::filesystem::path& directory);
absl::StatusOr<Vocabulary> read_vocabulary(const std::filesystem::path& directory);

}  // namespace gpt2
