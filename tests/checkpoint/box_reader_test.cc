#include "meshcomm/checkpoint/box_reader.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "tests/checkpoint/files.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using internal::BoxReader;
using internal::InputFile;

constexpr int64_t kElements = 3 << 20;  // Three times the stage, as floats.
constexpr int64_t kMisalignment = 3;

// Of `shape`, but perhaps transposed, and perhaps with gaps.
Tensor random_view(Shape shape, DType dtype, std::mt19937& random) {
  const int last = static_cast<int>(shape.size()) - 1;
  const int swapped = static_cast<int>(random() % 3 == 0 ? random() % shape.size() : last);
  const auto padded = static_cast<int>(random() % shape.size());
  std::swap(shape[swapped], shape[last]);
  const int64_t length = shape[padded];
  const auto padding = static_cast<int64_t>(random() % 2);
  shape[padded] += padding;
  return VALUE(VALUE(VALUE(Tensor::empty(shape, dtype)).narrow(padded, padding, length)).transpose(swapped, last));
}

TEST_CASE("any box of a stored tensor is read into any view", "[cpu]") {
  const TemporaryDirectory directory;
  std::vector<float> values(kElements);
  for (int64_t index = 0; index < kElements; ++index) values[index] = static_cast<float>(index);
  const std::string content(reinterpret_cast<const char*>(values.data()), kElements * sizeof(float));
  const InputFile file =
      VALUE(InputFile::open(write_file(directory / "data", std::string(kMisalignment, '?') + content)));
  const Tensor all = VALUE(Tensor::from_vector(values, {kElements}));

  const std::vector<Shape> shapes = {{kElements}, {2, kElements / 2}, {kElements / 8, 8}, {3072, 1024},
                                     {384, 8192}, {48, 256, 256},     {3, 65536, 16},     {2, 3, 8, 16, 4096}};
  std::mt19937 random(7);
  BoxReader reader(nullptr);
  for (int round = 0; round < 120; ++round) {
    Tensor box = VALUE(all.reshape(shapes[round % shapes.size()]));
    for (int dim = 0; dim < std::ssize(box.shape()); ++dim) {
      if (random() % 3 == 0) continue;
      const int64_t length = box.shape()[dim];
      const int64_t kept =
          1 + static_cast<int64_t>(random() % (random() % 3 == 0 ? std::min<int64_t>(length, 4) : length));
      box = VALUE(box.narrow(dim, static_cast<int64_t>(random() % (length - kept + 1)), kept));
    }
    const bool casts = round % 5 == 0;
    const Tensor target = random_view(box.shape(), casts ? DType::float64 : DType::float32, random);
    const Context context(
        absl::StrCat(to_string(box.strides()), " to ", to_string(target), to_string(target.strides())));
    const int64_t begin = kMisalignment + (static_cast<char*>(box.data()) - static_cast<char*>(all.data()));
    EXPECT_OK(reader.read(file, {begin, box.strides(), DType::float32}, target));
    if (casts) {
      const std::vector<float> expected = values_of<float>(box);
      EXPECT_EQ(values_of<double>(target), std::vector<double>(expected.begin(), expected.end()));
    } else {
      EXPECT_EQ(bytes_of(target), bytes_of(box));
    }
  }
}

TEST_CASE("a file that is cut short while it is open gives an error", "[cpu]") {
  const TemporaryDirectory directory;
  const fs::path path = write_file(directory / "data", std::string(1 << 20, 'x'));
  const InputFile file = VALUE(InputFile::open(path));
  fs::resize_file(path, 1000);
  for (const int64_t width : {4, 8192, 16384}) {
    const Tensor target = VALUE(Tensor::empty({64, width}, DType::uint8));
    EXPECT_ERROR(BoxReader(nullptr).read(file, {0, {16384, 1}, DType::uint8}, target), kDataLoss, "data", "shorter");
  }
  EXPECT_ERROR(file.check_still(file.version()), kDataLoss, "data", "changed");
}

}  // namespace
}  // namespace meshcomm::test
