#include <cmath>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "examples/gpt2/model.h"
#include "examples/gpt2/tokenizer.h"
#include "meshcomm/core/steady_clock.h"
#include "tests/checkpoint/files.h"
#include "tests/dtensor/allocations.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using Tokens = std::vector<int>;
using Vector = std::vector<double>;

// Tokens 0 to 255 are the bytes. The merges' results follow in order, and then the end of text.
constexpr const char* kMerges[] = {"b c", "a b", "a a", "Ġ a", "aa aa", "' s", "Ġ Ġ", "Ã ©", "a Ã", "a 1"};
enum : int { kBc = 256, kAb, kAa, kSpaceA, kAaaa, kApostropheS, kTwoSpaces, kEAcute, kEndOfText = 266 };
constexpr int kLayers = 3, kHeads = 12, kHeadSize = 2, kWidth = kHeads * kHeadSize, kMlpWidth = 38, kPositions = 40;

std::string vocabulary_json() {
  std::string json = "{";
  for (int byte = 0; byte < 256; ++byte) {
    const int letter = byte <= 32 ? 256 + byte : byte == 173 ? 323 : byte >= 127 && byte <= 160 ? 162 + byte : byte;
    absl::StrAppend(&json, "\"\\u", absl::Hex(letter, absl::kZeroPad4), "\":", byte, ",");
  }
  int token = 256;
  for (const char* merge : kMerges)
    absl::StrAppend(&json, "\"", absl::StrReplaceAll(merge, {{" ", ""}}), "\":", token++, ",");
  return absl::StrCat(json, "\"<|endoftext|>\":", token, "}");
}

// A model with random weights on the disk, and GPT-2 written out plainly: in doubles, with no cache and no shards.
class SmallModel {
 public:
  // Fine-tuned models often have a prefix on their names, and a matrix of their own for the logits.
  explicit SmallModel(bool fine_tuned = false) : root_(fine_tuned ? "transformer." : "") {
    add(root_ + "wte.weight", {kEndOfText + 1, kWidth});
    add(root_ + "wpe.weight", {kPositions, kWidth}, 6);  // Or the text soon repeats one token.
    output_ = fine_tuned ? "lm_head.weight" : "wte.weight";
    if (fine_tuned) add(output_, {kEndOfText + 1, kWidth});
    for (int layer = 0; layer < kLayers; ++layer) {
      for (const char* norm : {"ln_1", "ln_2"}) add_module(in_layer(layer, norm), {kWidth});
      add_module(in_layer(layer, "attn.c_attn"), {kWidth, 3 * kWidth});
      add_module(in_layer(layer, "attn.c_proj"), {kWidth, kWidth});
      add_module(in_layer(layer, "mlp.c_fc"), {kWidth, kMlpWidth});
      add_module(in_layer(layer, "mlp.c_proj"), {kMlpWidth, kWidth});
    }
    add_module(root_ + "ln_f", {kWidth});
    write_file(directory_ / "model.safetensors", safetensors(stored_));
    write_file(directory_ / "vocab.json", vocabulary_json());
    write_file(directory_ / "merges.txt",
               absl::StrCat("#version: 0.2\r\n", absl::StrJoin(kMerges, "\r\n"), "\r\n\r\n"));
    configure(fine_tuned ? R"("tie_word_embeddings": false)" : R"("model_type": "gpt2")");
  }

  const fs::path& path() const { return directory_.path(); }

  // `entries` override the usual ones.
  void configure(const std::string& entries) const {
    write_file(directory_ / "config.json",
               absl::StrCat(R"({"n_layer":)", kLayers, R"(,"n_head":)", kHeads, R"(,"n_embd":)", kWidth,
                            R"(,"n_inner":)", kMlpWidth, R"(,"n_positions":)", kPositions, R"(,"vocab_size":)",
                            kEndOfText + 1, ",", entries, "}"));
  }

  Tokens continue_to(size_t length, Tokens tokens) const {
    while (tokens.size() < length) tokens.push_back(likeliest_after(tokens));
    return tokens;
  }

 private:
  std::string in_layer(int layer, const char* name) const { return absl::StrCat(root_, "h.", layer, ".", name); }

  void add(const std::string& name, const Shape& shape, float spread = 1, float mean = 0) {
    std::vector<float>& values = weights_[name];
    while (std::ssize(values) < count_of(shape))
      values.push_back(mean + spread * ((random_() % 2001) / 2000.0F - 0.5F));
    stored_.push_back({name, "F32", shape, as_bytes(values)});
  }
  void add_module(const std::string& name, const Shape& shape) {
    add(name + ".weight", shape, 1, shape.size() == 1 ? 1 : 0);
    add(name + ".bias", {shape.back()}, 0.3F);
  }

  Vector affine(const std::string& name, const Vector& x, Vector onto = {}) const {
    const float* weight = weights_.at(name + ".weight").data();
    const std::vector<float>& bias = weights_.at(name + ".bias");
    onto.resize(bias.size());
    for (size_t out = 0; out < bias.size(); ++out) onto[out] += bias[out];
    for (const double input : x) {
      for (double& output : onto) output += input * *weight++;
    }
    return onto;
  }

  Vector normed(const std::string& name, Vector x) const {
    const std::vector<float>&weight = weights_.at(name + ".weight"), &bias = weights_.at(name + ".bias");
    double mean = 0, variance = 0;
    for (const double value : x) mean += value / kWidth;
    for (const double value : x) variance += (value - mean) * (value - mean) / kWidth;
    for (int at = 0; at < kWidth; ++at) x[at] = (x[at] - mean) / std::sqrt(variance + 1e-5) * weight[at] + bias[at];
    return x;
  }

  // For the last of the tokens.
  static Vector attention(const std::vector<Vector>& qkv) {
    Vector out(kWidth);
    for (int head = 0; head < kWidth; head += kHeadSize) {
      double total = 0;
      for (const Vector& other : qkv) {
        double score = 0;
        for (int at = head; at < head + kHeadSize; ++at) score += qkv.back()[at] * other[kWidth + at];
        score = std::exp(score / std::sqrt(kHeadSize));
        total += score;
        for (int at = head; at < head + kHeadSize; ++at) out[at] += score * other[2 * kWidth + at];
      }
      for (int at = head; at < head + kHeadSize; ++at) out[at] /= total;
    }
    return out;
  }

  int likeliest_after(const Tokens& tokens) const {
    const std::vector<float>&wte = weights_.at(root_ + "wte.weight"), &wpe = weights_.at(root_ + "wpe.weight");
    std::vector<Vector> hidden(tokens.size());
    for (size_t token = 0; token < tokens.size(); ++token) {
      for (int at = 0; at < kWidth; ++at)
        hidden[token].push_back(wte[tokens[token] * kWidth + at] + wpe[token * kWidth + at]);
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      std::vector<Vector> qkv;
      for (Vector& x : hidden) {
        qkv.push_back(affine(in_layer(layer, "attn.c_attn"), normed(in_layer(layer, "ln_1"), x)));
        x = affine(in_layer(layer, "attn.c_proj"), attention(qkv), x);
        Vector wide = affine(in_layer(layer, "mlp.c_fc"), normed(in_layer(layer, "ln_2"), x));
        for (double& u : wide) u *= (1 + std::tanh(std::sqrt(2 / M_PI) * (u + 0.044715 * u * u * u))) / 2;
        x = affine(in_layer(layer, "mlp.c_proj"), wide, x);
      }
    }
    const Vector last = normed(root_ + "ln_f", hidden.back());
    const std::vector<float>& output = weights_.at(output_);
    Vector logits(kEndOfText + 1);
    for (size_t at = 0; at < output.size(); ++at) logits[at / kWidth] += output[at] * last[at % kWidth];
    return static_cast<int>(std::max_element(logits.begin(), logits.end()) - logits.begin());
  }

  TemporaryDirectory directory_;
  std::string root_, output_;
  std::mt19937 random_;
  std::map<std::string, std::vector<float>> weights_;
  std::vector<Stored> stored_;
};

// A rank that waits this long, as on a busy machine, sends a message to ask after its peer.
constexpr absl::Duration kLongWait = absl::Milliseconds(400);

TEST_CASE("every mesh gives the plain model's tokens, and decoding allocates nothing") {
  const SmallModel small(GENERATE(false, true));
  const Tokens prompt = {0, 266, 53, 54, 133, 134, 200};  // At the edges of the vocabulary's shards.
  const Tokens expected = small.continue_to(kPositions, prompt);
  REQUIRE(std::set(expected.begin() + prompt.size(), expected.end()).size() > 8);

  // At tp=5 one rank has no head, and at pp=4 one stage has no layer.
  for (const std::pair<int, int>& sizes : {std::pair{1, 1}, {1, 2}, {2, 1}, {2, 2}, {1, 5}, {4, 1}}) {
    on_ranks(sizes.first * sizes.second, [&](const World& world) {
      const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"pp", sizes.first}, {"tp", sizes.second}}));
      const Context context(to_string(mesh.grid()));
      gpt2::Model model = VALUE(gpt2::Model::load(mesh, small.path(), VALUE(gpt2::read_config(small.path()))));
      // The second text finds the first one's keys and values in the cache.
      for (const int given : {std::ssize(prompt), std::ssize(expected) / 2}) {
        Tokens tokens = expected;
        tokens.resize(given);
        int64_t in_decoding = 0, count_before = 0;
        absl::Duration time_before = -absl::InfiniteDuration();  // Leaves out the prompt's pass.
        EXPECT_OK(model.generate(Tokens(tokens), kPositions - given, [&](int token) {
          tokens.push_back(token);
          const absl::Duration now = internal::steady_now();
          if (now - time_before < kLongWait) in_decoding += allocation_count() - count_before;
          time_before = now;
          count_before = allocation_count();
        }));
        EXPECT_EQ(tokens, expected);
        EXPECT_EQ(in_decoding, 0);
      }
    });
  }
}

TEST_CASE("text is cut into words, whose bytes merge in the order that was learnt") {
  const SmallModel small;
  const std::string merges = GENERATE("", R"("b c",["a","b"],"a a","Ġ a","aa aa","' s","Ġ Ġ","Ã ©","a Ã","a 1")");
  if (!merges.empty()) {
    fs::remove(small.path() / "merges.txt");
    write_file(small.path() / "tokenizer.json",
               absl::StrCat(R"({"model":{"vocab":)", vocabulary_json(), R"(,"merges":[)", merges, "]}}"));
  }
  const gpt2::Tokenizer tokenizer = VALUE(gpt2::Tokenizer::load(small.path()));
  const auto encode = [&](const std::string& text) { return VALUE(tokenizer.encode(text)); };
  CHECK(encode("").empty());
  CHECK(encode("abc ab") == Tokens{'a', kBc, ' ', kAb});
  CHECK(encode("aaaaaaa") == Tokens{kAaaa, kAa, 'a'});
  CHECK(encode("a's a1") == Tokens{'a', kApostropheS, kSpaceA, '1'});
  CHECK(encode("   a  ") == Tokens{kTwoSpaces, kSpaceA, kTwoSpaces});
  CHECK(encode("aé") == Tokens{'a', kEAcute});
  CHECK(encode("aß") == Tokens{264, 0x9F});        // A letter, so it is in the word.
  CHECK(encode("a×") == Tokens{'a', 0xC3, 0x97});  // A symbol, so it is not.
  CHECK(encode(" <|endoftext|>a<|endoftext|>") == Tokens{' ', kEndOfText, 'a', kEndOfText});
  CHECK(encode(std::string(100000, 'a')) == Tokens(25000, kAaaa));

  const Bytes noise = random_bytes(5000, 1);
  std::string decoded;
  for (const int token : encode({noise.begin(), noise.end()})) decoded += tokenizer.decode(token);
  CHECK(Bytes(decoded.begin(), decoded.end()) == noise);
}

Outcome run_gpt2(int ranks, const fs::path& model, const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {MESHCOMM_COMMAND, "run", "-n", absl::StrCat(ranks), GPT2, "--model", model};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return run_program(command);
}

void check_says_once(const Outcome& outcome, int exit_code, const std::string& text) {
  INFO(outcome.output << "\nshould have, once: " << text);
  CHECK(outcome.exit_code == exit_code);
  CHECK(std::vector<std::string>(absl::StrSplit(outcome.output, text)).size() == 2);
}

TEST_CASE("gpt2 prints the text once, with its speed, and stops where the text ends") {
  const SmallModel small;
  const Tokens tokens = small.continue_to(9, {'a', kBc, kSpaceA});
  const gpt2::Tokenizer tokenizer = VALUE(gpt2::Tokenizer::load(small.path()));
  std::string text;
  for (const int token : tokens) text += tokenizer.decode(token);
  const Outcome outcome = run_gpt2(4, small.path(), {"--mesh", "pp=2,tp=2", "--prompt", "abc a", "--tokens", "6"});
  for (const std::string& part : {text + "\n", std::string("6 tokens on pp=2,tp=2: "), std::string(" tokens/s, ")}) {
    check_says_once(outcome, 0, part);
  }

  small.configure(absl::StrCat(R"("eos_token_id":)", tokens[3]));
  check_says_once(run_gpt2(2, small.path(), {"--prompt=abc a", "--tokens=6", "--ids"}), 0,
                  absl::StrCat("97 256 259 ", tokens[3], "\n"));
}

TEST_CASE("gpt2 names a mistake once") {
  const SmallModel small;
  const auto check_refuses = [&](const std::vector<std::string>& arguments, const std::string& text) {
    check_says_once(run_gpt2(2, small.path(), arguments), 1, text);
  };
  check_says_once(run_gpt2(2, small.path() / "absent", {}), 1,
                  "absent/config.json. Download GPT-2 with scripts/get-gpt2");
  check_refuses({"--mesh", "pp=2,tp=2"}, "has 4 ranks, and this job has 2");
  check_refuses({"--prompt", "abc", "--tokens", "39"}, "the prompt has 2 tokens and 39 more were asked for");
  for (const auto& [entry, text] : {std::pair{R"("model_type": "llama")", "has model_type \"llama\""},
                                    {R"("n_head": 0)", "n_head is 0"},
                                    {R"("n_head": 5)", "n_head does not divide n_embd"},
                                    {R"("n_layer": 4)", "h.3."},
                                    {"", "config.json is damaged"}}) {
    small.configure(entry);
    const Outcome outcome = run_gpt2(2, small.path(), {});
    check_says_once(outcome, 1, "gpt2: ");
    CHECK(outcome.output.find(text) != std::string::npos);
  }
  write_file(small.path() / "merges.txt", "x y\n");
  EXPECT_ERROR(gpt2::Tokenizer::load(small.path()), kDataLoss, "lacks \"xy\"");
}

}  // namespace
}  // namespace meshcomm::test
