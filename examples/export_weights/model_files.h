// safetensors files without meshcomm's reader, so that a fault in it cannot hide behind itself.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "meshcomm/meshcomm.h"

namespace export_weights {

// The bytes that a model's files hold for each name.
class StoredBytes {
 public:
  // `model` is a path that checkpoint::describe has accepted.
  static absl::StatusOr<StoredBytes> open(const std::filesystem::path& model);

  // False where a checkpoint has the tensor in pieces, or only under a name that it is tied to.
  bool has_whole(const std::string& name, int64_t bytes) const;

  // DataLoss, with the first byte that differs, unless `tensor`, which is row-major and on the CPU, is as stored.
  absl::Status compare(const std::string& name, const meshcomm::Tensor& tensor) const;

 private:
  struct Range {
    std::filesystem::path file;
    int64_t begin, end;
  };
  void add_model(const std::filesystem::path& path);
  static std::map<std::string, Range> ranges_in(const std::filesystem::path& file);

  std::map<std::string, Range> ranges_;
};

// A narrow GPT-2 with random weights, the same in every process. Its file has no name, so nothing can be left behind.
class GeneratedModel {
 public:
  static absl::StatusOr<GeneratedModel> create();
  std::filesystem::path path() const;

 private:
  std::shared_ptr<std::FILE> file_;
};

}  // namespace export_weights
