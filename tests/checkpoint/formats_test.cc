// What describe accepts and refuses. load finds its tensors by the same code.
#include <sys/stat.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/checkpoint.h"
#include "tests/checkpoint/files.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using checkpoint::describe;

// "a:int64[2] b:float32[3,4]"
std::string summary(const fs::path& path) {
  std::string text;
  for (const auto& [name, tensor] : VALUE(describe(path))) {
    const auto& meta = std::get<Tensor>(tensor);
    EXPECT(meta.device().is_meta());
    absl::StrAppend(&text, text.empty() ? "" : " ", name, ":", to_string(meta.dtype()), to_string(meta.shape()));
  }
  return text;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape, int begin, int end) {
  return absl::StrCat("\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":[)", begin, ",",
                      end, "]}");
}

const std::string kEntry = entry("w", "F32", "[2]", 0, 8);

TEST_CASE("a header is accepted in every form that the format's own reader accepts", "[cpu]") {
  const TemporaryDirectory directory;
  const auto read = [&](const std::string& header, size_t data_bytes) {
    return summary(write_file(directory / "m.safetensors", with_header(header, data_bytes)));
  };
  CHECK(read("{}", 0).empty());
  CHECK(read("{" + kEntry + "}     ", 8) == "w:float32[2]");
  CHECK(read(" {\r\n\t" + kEntry + R"(,"__metadata__":null})", 8) == "w:float32[2]");
  CHECK(read("{" + entry("", "BOOL", "[]", 0, 1) + "}", 1) == ":" + to_string(DType::boolean) + "[]");
  CHECK(read("{" + entry("\\u00e9", "U8", "[1]", 0, 1) + "}", 1) == "\xc3\xa9:uint8[1]");
  CHECK(read("{" + kEntry + "," + entry("w", "I16", "[4]", 0, 8) + "}", 8) == "w:int16[4]");
  CHECK(read("{" + kEntry + "," + entry("x", "F64", "[0,3]", 0, 0) + "," + entry("a", "F64", "[0]", 8, 8) + "}", 8) ==
        "a:float64[0] w:float32[2] x:float64[0,3]");
  CHECK(read(R"({"w":{"more":{"shape":[[1.5]]},"data_offsets":[0,2],"shape":[1],"dtype":"BF16"}})", 2) ==
        "w:bfloat16[1]");
}

TEST_CASE("a damaged header is refused with the file's name and the fault", "[cpu]") {
  const TemporaryDirectory directory;
  struct Case {
    std::string content, fault;
  };
  const auto one = [](const std::string& dtype, const std::string& shape, int begin, int end) {
    return with_header("{" + entry("w", dtype, shape, begin, end) + "}", 8);
  };
  const auto beside = [](const std::string& other, size_t data_bytes) {
    return with_header("{" + kEntry + "," + other + "}", data_bytes);
  };
  std::string many_dims = "[1";
  for (int dim = 0; dim < 64; ++dim) many_dims += ",1";
  const std::vector<Case> cases = {
      {"", "0 bytes"},
      {"1234567", "7 bytes"},
      {with_header("{" + kEntry + "}", 8).substr(0, 20), "ends inside its header"},
      {with_header("{" + kEntry + "}", 7), "1 bytes past the end"},
      {with_header("{" + kEntry + "}", 9), "last 1 bytes"},
      {with_header("", 0), "JSON"},
      {with_header("[]", 0), "not a JSON object"},
      {with_header("{" + kEntry, 8), "JSON"},
      {with_header("{" + kEntry + "}x", 8), "JSON"},
      {with_header("{" + kEntry + "}" + std::string(3, '\0'), 8), "JSON"},
      {with_header("{" + entry("\xff", "U8", "[]", 0, 1) + "}", 1), "UTF-8"},
      {beside(entry("x", "U8", "[1]", 9, 10), 10), "\"x\" follows a gap of 1"},
      {beside(entry("x", "U8", "[2]", 7, 9), 9), R"("x" overlaps tensor "w")"},
      {beside(entry("x", "F32", "[2]", 0, 8), 8), "overlaps"},
      {beside(entry("x", "F32", "[0]", 4, 4), 8), "overlaps"},
      {beside(R"("x":7)", 8), "\"x\" is not described"},
      {beside(R"("x":{"shape":[0],"data_offsets":[8,8]})", 8), "no dtype"},
      {beside(R"("x":{"dtype":"U8","data_offsets":[8,8]})", 8), "no shape"},
      {beside(R"("x":{"dtype":"U8","shape":[0],"data_offsets":[8]})", 8), "no pair"},
      {beside(R"("x":{"dtype":"U8","shape":[0],"data_offsets":[8,8,8]})", 8), "at most 2"},
      {beside(R"("x":{"dtype":["U8"],"shape":[0],"data_offsets":[8,8]})", 8), "not text"},
      {beside(R"("__metadata__":{"step":5})", 8), "\"step\" is not text"},
      {beside(R"("__metadata__":["a"])", 8), "metadata"},
      {one("f32", "[2]", 0, 8), "unknown dtype \"f32\""},
      {one("\\u001b[2J", "[2]", 0, 8), "\"\\x1b[2J\""},
      {one("F32", "[2.0]", 0, 8), "\"shape\""},
      {one("F32", "[-2]", 0, 8), "\"shape\""},
      {one("F32", "[[2]]", 0, 8), "\"shape\""},
      {one("F32", "2", 0, 8), "\"shape\""},
      {one("F32", "[18446744073709551615]", 0, 8), "\"shape\""},
      {one("I64", many_dims + "]", 0, 8), "at most 64"},
      {one("F32", "[4611686018427387906]", 0, 8), "impossibly large"},
      {one("F32", "[4294967296,4294967296]", 0, 0), "impossibly large"},
      {one("F32", "[3]", 0, 8), "takes 12 bytes"},
      {one("F32", "[2]", 8, 0), "takes 8 bytes"},
      {one("F4", "[17]", 0, 8), "whole bytes"},
      {beside(R"("x":{"more":)" + std::string(1'000'000, '['), 8), "nested"},
  };
  for (const Case& bad : cases) {
    const Context context(bad.fault);
    EXPECT_ERROR(describe(write_file(directory / "bad.safetensors", bad.content)), kDataLoss, "bad.safetensors",
                 bad.fault);
  }
}

TEST_CASE("a header or index over 100 MB is refused unread", "[cpu]") {
  const TemporaryDirectory directory;
  const Bytes length = as_bytes<uint64_t>({100'000'001});
  for (const char* name : {"huge.safetensors", "huge.json"}) {
    fs::resize_file(write_file(directory / name, {length.begin(), length.end()}), 200'000'000);
    EXPECT_ERROR(describe(directory / name), kDataLoss, name, "100 MB");
  }
}

TEST_CASE("a randomly altered header is read or refused, and nothing else", "[cpu]") {
  const TemporaryDirectory directory;
  const std::string good = safetensors({counting("a", {2, 1}), counting("b", {}), counting("c", {0})}, R"({"k":"v"})");
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string content = good;
    for (int change = 0; change <= round % 3; ++change) {
      content[random() % content.size()] = round % 2 == 0 ? good[random() % good.size()] : static_cast<char>(random());
    }
    const absl::Status status = describe(write_file(directory / "m.safetensors", content)).status();
    if (!status.ok()) EXPECT_ERROR(status, kDataLoss, "m.safetensors");
    refused += status.ok() ? 0 : 1;
  }
  CHECK(refused > 1000);
}

TEST_CASE("a file of another kind is called what it is", "[cpu]") {
  const TemporaryDirectory directory;
  const auto read = [&](const std::string& content) { return describe(write_file(directory / "file", content)); };
  EXPECT_ERROR(read("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"), kDataLoss, "git lfs pull");
  EXPECT_ERROR(read(std::string("PK\3\4\0\0\0\0archive/data.pkl", 24)), kDataLoss, "PyTorch", "save_file");
  EXPECT_ERROR(read("\x80\x02\x8a\x0al\xfc\x9c\x46\xf9 j"), kDataLoss, "PyTorch");
  EXPECT_ERROR(read("<!DOCTYPE html><html>"), kDataLoss, "web page");
  EXPECT_ERROR(describe(write_file(directory / "config.json", R"({"n_layer":12})")), kDataLoss, "weight_map");

  REQUIRE(mkfifo((directory / "pipe").c_str(), 0600) == 0);
  EXPECT_ERROR(describe(directory / "pipe"), kInvalidArgument, "not a regular file");
  EXPECT_ERROR(describe(directory / "absent"), kNotFound, "absent");
  EXPECT_ERROR(describe(""), kInvalidArgument, "empty");
  EXPECT_ERROR(describe(directory.path()), kNotFound, "no .safetensors file");
  write_file(directory / "pytorch_model.bin", "PK\3\4");
  EXPECT_ERROR(describe(directory.path()), kNotFound, "pytorch_model.bin", "convert");
}

TEST_CASE("a directory is read by its index, else model.safetensors, else its listing", "[cpu]") {
  const TemporaryDirectory directory;
  write_file(directory / "one.safetensors", safetensors({counting("a", {1})}));
  write_file(directory / "TWO.SAFETENSORS", safetensors({counting("b", {2})}));
  write_file(directory / "._one.safetensors", "left by macOS");
  CHECK(summary(directory.path()) == "a:int64[1] b:int64[2]");

  write_file(directory / "consolidated.safetensors", safetensors({counting("a", {3}), counting("c", {3})}));
  EXPECT_ERROR(describe(directory.path()), kInvalidArgument, "\"a\"", "consolidated.safetensors", "one.safetensors");

  write_file(directory / "unet.safetensors.index.json", index_of({{"c", "consolidated.safetensors"}}));
  CHECK(summary(directory.path()) == "c:int64[3]");

  write_file(directory / "model.safetensors", safetensors({counting("m", {4})}));
  CHECK(summary(directory / "") == "m:int64[4]");

  const std::string index = index_of({{"a", "./one.safetensors"}, {"c", "consolidated.safetensors"}});
  write_file(directory / "model.safetensors.index.json", "\xef\xbb\xbf" + index + "\r\n");
  CHECK(summary(directory.path()) == "a:int64[1] c:int64[3]");
  CHECK(summary(directory / "model.safetensors.index.json") == "a:int64[1] c:int64[3]");
}

TEST_CASE("a numbered series with a file missing is refused, even with no index", "[cpu]") {
  const int first = GENERATE(0, 1);
  const int absent = GENERATE(1, 2);
  const TemporaryDirectory directory;
  const auto name = [](int number) { return absl::StrCat("model-0000", number, "-of-00003.safetensors"); };
  for (int number = first; number < first + 3; ++number) {
    write_file(directory / name(number), safetensors({counting(name(number), {1})}));
  }
  CHECK(VALUE(describe(directory.path())).size() == 3);
  fs::remove(directory / name(absent));
  EXPECT_ERROR(describe(directory.path()), kDataLoss, name(absent) + " is missing");
}

TEST_CASE("an index must be right about its files, and cannot lead outside its directory", "[cpu]") {
  const TemporaryDirectory directory;
  const fs::path outside = write_file(directory / "outside.safetensors", safetensors({counting("a", {1})}));
  write_file(directory / "model/sub/inside.safetensors", safetensors({counting("a", {2})}));
  const auto read = [&](const std::string& index) {
    write_file(directory / "model/model.safetensors.index.json", index);
    return describe(directory / "model");
  };
  EXPECT_OK(read(index_of({{"a", "sub/inside.safetensors"}})));
  for (const std::string& file : std::vector<std::string>{"../outside.safetensors", "sub/../../outside.safetensors",
                                                          outside, "", "..\\u0000/outside.safetensors"}) {
    EXPECT_ERROR(read(index_of({{"a", file}})), kDataLoss, "index.json", "inside its directory");
  }
  EXPECT_ERROR(read(index_of({{"a", "gone.safetensors"}})), kDataLoss, "gone.safetensors", "missing");
  EXPECT_ERROR(read(index_of({{"b", "sub/inside.safetensors"}})), kDataLoss, "inside.safetensors",
               "lacks tensor \"b\"");
  EXPECT_ERROR(read(R"({"weight_map":{"a":1}})"), kDataLoss, "no file name");
  EXPECT_ERROR(read(R"({"weight_map":["a"]})"), kDataLoss, "weight_map");
  EXPECT_ERROR(read(R"({"weight_map":{)"), kDataLoss, "index.json", "JSON");
  EXPECT_ERROR(read("{\n\"weight_map\": {\n\"a\": \"sub/inside.safetensors\",\n}\n}\n"), kDataLoss, "on line 4");
  EXPECT_ERROR(read(std::string(1'000'000, '[')), kDataLoss, "nested");
}

TEST_CASE("the hub's cache is read through its links", "[cpu]") {
  const TemporaryDirectory directory;
  const fs::path model = directory / "models--org--name";
  write_file(model / "blobs/11", safetensors({counting("a", {2})}));
  write_file(model / "blobs/22", index_of({{"a", "part.safetensors"}}));
  write_file(model / "refs/main", "abc\n");
  fs::create_directories(model / "snapshots/abc");
  fs::create_symlink("../../blobs/11", model / "snapshots/abc/part.safetensors");
  fs::create_symlink("../../blobs/22", model / "snapshots/abc/model.safetensors.index.json");
  for (const char* path : {"", "snapshots/abc", "snapshots/abc/part.safetensors", "blobs/11"}) {
    CHECK(summary(model / path) == "a:int64[2]");
  }
  write_file(model / "refs/main", "../blobs");
  EXPECT_ERROR(describe(model), kDataLoss, "refs/main");
}

TEST_CASE("pieces saved by torch.distributed.checkpoint are joined, and never taken for whole tensors", "[cpu]") {
  const TemporaryDirectory directory;
  const auto piece_at = [](const std::string& corner) {
    return safetensors({counting("w", {3, 2})},
                       R"({"DCP_SHARDING_INFO":"{\"w\": {\"saved_offsets\": )" + corner + R"(}}"})");
  };
  const fs::path first = write_file(directory / "shard-00001-model-00001-of-00001.safetensors", piece_at("[0, 0]"));
  const fs::path second = write_file(directory / "shard-00002-model-00001-of-00001.safetensors", piece_at("[3, 0]"));
  CHECK(summary(directory.path()) == "w:int64[6,2]");
  for (const fs::path& path : {first, second}) EXPECT_ERROR(describe(path), kInvalidArgument, "pieces", "directory");
  for (const auto& [corner, fault] : std::map<std::string, std::string>{{"[4, 0]", "may be missing"},
                                                                        {"[2, 0]", "overlaps"},
                                                                        {"[3]", "number of dims"},
                                                                        {"[-3, 0]", "not a list of offsets"}}) {
    write_file(second, piece_at(corner));
    EXPECT_ERROR(describe(directory.path()), kDataLoss, "\"w\"", fault);
  }
  write_file(second, safetensors({counting("v", {1})}));
  EXPECT_ERROR(describe(directory.path()), kDataLoss, "shard-00002", "not one of them");
  write_file(second, piece_at("[3, 0]"));
  write_file(directory / "model.safetensors.index.json", index_of({{"w", second.filename()}}));
  EXPECT_ERROR(describe(directory.path()), kInvalidArgument, "pieces");
  write_file(directory / "model.safetensors.index.json", index_of({{"w", first.filename()}}));
  CHECK(summary(directory.path()) == "w:int64[3,2]");
}

}  // namespace
}  // namespace meshcomm::test
