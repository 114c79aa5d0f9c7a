#include "tokenizer.h"

#include <unicode/regex.h>

#include <memory>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "meshcomm/core/status_macros.h"

namespace gpt2 {
namespace {

constexpr char kEndOfText[] = "<|endoftext|>";
// A contraction; letters, digits or symbols, with the space before them; or spaces, less the one that a word takes.
constexpr char kWord[] = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The files spell a printable byte as its Latin-1 character, and the other bytes as U+0100 and up.
absl::flat_hash_map<char16_t, char> alphabet() {
  absl::flat_hash_map<char16_t, char> byte_of;
  char16_t spare = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    byte_of[printable ? byte : spare++] = static_cast<char>(byte);
  }
  return byte_of;
}

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::load(const std::filesystem::path& directory) {
  MESHCOMM_ASSIGN_OR_RETURN(const Vocabulary vocabulary, read_vocabulary(directory));
  absl::Status status;
  const auto id_of = [&](const std::string& name) {
    if (const auto found = vocabulary.ids.find(name); found != vocabulary.ids.end()) return found->second;
    status.Update(absl::DataLossError(absl::StrCat("the tokenizer in ", directory.string(), " lacks \"", name, "\".")));
    return 0;
  };

  Tokenizer tokenizer;
  tokenizer.end_of_text_ = id_of(kEndOfText);
  absl::flat_hash_map<char16_t, char> byte_of = alphabet();
  for (const auto& [letter, byte] : byte_of) {
    std::string name;
    tokenizer.token_of_byte_[static_cast<uint8_t>(byte)] = id_of(icu::UnicodeString(letter).toUTF8String(name));
  }
  for (const auto& [name, token] : vocabulary.ids) {
    const auto letters = icu::UnicodeString::fromUTF8(name);
    for (int at = 0; at < letters.length(); ++at) tokenizer.bytes_of_token_[token] += byte_of[letters[at]];
  }
  int order = 0;
  for (const std::string& merge : vocabulary.merges) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(merge, ' ');
    tokenizer.merges_[{id_of(pair.first), id_of(pair.second)}] = {order++, id_of(pair.first + pair.second)};
  }
  MESHCOMM_RETURN_IF_ERROR(status);
  return tokenizer;
}

absl::StatusOr<std::vector<int>> Tokenizer::encode(std::string_view text) const {
  UErrorCode error = U_ZERO_ERROR;
  icu::RegexMatcher words(kWord, 0, error);
  std::vector<int> tokens;
  for (;;) {
    const std::string_view passage = text.substr(0, text.find(kEndOfText));
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the length is passed.
    const icu::LocalUTextPointer utf8(utext_openUTF8(nullptr, passage.data(), std::ssize(passage), &error));
    for (words.reset(utf8.getAlias()); words.find(error);) {
      encode_word(passage.substr(words.start(error), words.end(error) - words.start(error)), tokens);
    }
    if (U_FAILURE(error))
      return absl::ResourceExhaustedError(absl::StrCat("cannot split the text: ", u_errorName(error)));
    if (passage.size() == text.size()) return tokens;
    tokens.push_back(end_of_text_);
    text.remove_prefix(passage.size() + std::string_view(kEndOfText).size());
  }
}

void Tokenizer::encode_word(std::string_view word, std::vector<int>& tokens) const {
  std::map<size_t, int> token_at;               // By the place of its first byte.
  std::set<std::pair<int, size_t>> candidates;  // A merge's order and place. Earlier merges may have outdated it.
  const auto merge_at = [&](auto left) {
    const auto right = std::next(left);
    return right == token_at.end() ? merges_.end() : merges_.find({left->second, right->second});
  };
  const auto consider = [&](auto left) {
    if (const auto merge = merge_at(left); merge != merges_.end()) candidates.emplace(merge->second.order, left->first);
  };
  for (size_t at = 0; at < word.size(); ++at) token_at[at] = token_of_byte_[static_cast<uint8_t>(word[at])];
  for (auto left = token_at.begin(); left != token_at.end(); ++left) consider(left);

  while (!candidates.empty()) {
    const auto [order, place] = candidates.extract(candidates.begin()).value();
    const auto left = token_at.find(place);
    const auto merge = left == token_at.end() ? merges_.end() : merge_at(left);
    if (merge == merges_.end() || merge->second.order != order) continue;
    left->second = merge->second.token;
    token_at.erase(std::next(left));
    consider(left);
    if (left != token_at.begin()) consider(std::prev(left));
  }
  for (const auto& [place, token] : token_at) tokens.push_back(token);
}

std::string_view Tokenizer::decode(int token) const {
  const auto found = bytes_of_token_.find(token);
  return found == bytes_of_token_.end() ? std::string_view() : found->second;
}

}  // namespace gpt2
