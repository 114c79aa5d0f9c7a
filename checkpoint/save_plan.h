// Who writes what. Each member lists what it holds, the first makes the plan from all the listings, and each gets back
// the orders for its own files. Nothing here communicates.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/checkpoint/manifest.h"

namespace meshcomm::internal {

struct SaveListing {
  // What a member holds of a tensor. Most tensors of a model have one of a few forms.
  struct Form {
    DType dtype;
    Shape shape;
    std::vector<Extent> boxes;  // None is empty.
    friend bool operator<(const Form& a, const Form& b) {
      return std::tie(a.dtype, a.shape, a.boxes) < std::tie(b.dtype, b.shape, b.boxes);
    }
  };
  struct Entry {
    std::string name;
    size_t form;
    size_t tied_to;                  // The first entry with the same memory, which may be this one.
    std::optional<uint64_t> digest;  // Of its values, if they are to be compared with the other members'.
  };

  std::map<std::string, std::string> metadata;
  std::vector<Form> forms;
  std::vector<Entry> entries;

  std::string encode() const;
};

struct FileOrder {
  struct Piece {
    std::string name;
    Extent block;  // It lies within one of the member's boxes, unless the tensor has no elements.
  };
  std::string file_name;
  std::vector<Piece> pieces;  // In the order of their bytes.
};
std::vector<FileOrder> decode_orders(const std::string& text);

struct SavePlan {
  ManifestContents contents;                  // Its files have only their names.
  std::vector<std::vector<size_t>> files_of;  // For each member, in contents.files.
  std::vector<std::string> orders;            // For each member, one for each of those files, encoded.
};

// Every element is written by one member, and replicas take turns. `name_of` names a member in an error.
absl::StatusOr<SavePlan> plan_save(std::vector<std::string> listings, const std::function<std::string(int)>& name_of);

}  // namespace meshcomm::internal
