#include "meshcomm/dtensor/placement.h"

#include <optional>
#include <ostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "meshcomm/core/shape.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm {
namespace {

// Reads this grammar, where a list may end with a comma:
//   placements: a list of placement, bare or in () or []
//   placement:  R | Replicate | P | Partial | S | Shard, then a list of argument in ()
//   argument:   value | key=value, where a value is a word, a number, or a list of numbers in () or []
class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), lowered_(absl::AsciiStrToLower(text_)), rest_(lowered_) {}

  absl::StatusOr<Placements> placements() {
    Placements placements;
    const auto add = [&]() -> absl::Status {
      MESHCOMM_ASSIGN_OR_RETURN(placements.emplace_back(), placement());
      return absl::OkStatus();
    };
    const std::optional<char> closer = open_bracket();
    if (!closer && peek() == kEnd) return expected("R, S(DIM) or P(OP)");
    MESHCOMM_RETURN_IF_ERROR(list(closer.value_or(kEnd), add));
    if (!take(kEnd)) return expected("the end");
    return placements;
  }

 private:
  static constexpr char kEnd = '\0';

  absl::StatusOr<Placement> placement() {
    if (take_word("r") || take_word("replicate")) {
      if (take('(') && !take(')')) return expected("\")\"");
      return Replicate{};
    }
    if (take_word("p") || take_word("partial")) {
      Partial partial;
      if (take('(') && !take(')')) {
        if (!take_key("reduce_op")) take_key("reduce");
        MESHCOMM_ASSIGN_OR_RETURN(partial.reduce, reduce_op());
        if (!take(')')) return expected("\")\"");
      }
      return partial;
    }
    if (take_word("s") || take_word("shard")) return shard();
    if (word() == "_stridedshard" || word() == "_s") return expected("S(DIM,order=1) in place of a strided shard");
    return expected("R, S(DIM) or P(OP)");
  }

  absl::StatusOr<ReduceOp> reduce_op() {
    const bool quoted = take('\'') || take('"');
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max, ReduceOp::avg}) {
      if (!take_word(to_string(op))) continue;
      if (quoted && !take('\'') && !take('"')) return expected("a closing quote");
      return op;
    }
    return expected("sum, product, min, max or avg");
  }

  absl::StatusOr<Placement> shard() {
    Shard shard;
    if (!take('(')) return expected("a dim in brackets, as in S(0)");
    take_key("dim");
    MESHCOMM_RETURN_IF_ERROR(number(shard.dim));
    if (!take(',') && peek() != ')') return expected("\",\" or \")\"");
    MESHCOMM_RETURN_IF_ERROR(list(')', [&] {
      if (take_key("sizes")) return numbers(shard.sizes);
      if (take_key("block")) return number(shard.block);
      if (take_key("segments")) return numbers(shard.segments);
      if (take_key("order")) return number(shard.order);
      return expected("sizes=, block=, segments= or order=");
    }));
    return shard;
  }

  absl::Status numbers(std::vector<int64_t>& values) {
    const std::optional<char> closer = open_bracket();
    if (!closer) return expected("a list such as [8,4,4]");
    values.clear();
    return list(*closer, [&] { return number(values.emplace_back()); });
  }

  template <typename Integer>
  absl::Status number(Integer& value) {
    const absl::string_view digits = word();
    if (!absl::SimpleAtoi(digits, &value)) return expected("a whole number");
    rest_.remove_prefix(digits.size());
    return absl::OkStatus();
  }

  template <typename ReadItem>
  absl::Status list(char closer, const ReadItem& read_item) {
    while (!take(closer)) {
      MESHCOMM_RETURN_IF_ERROR(read_item());
      if (take(',') || peek() == closer) continue;
      return expected(closer == kEnd ? "\",\"" : absl::StrCat("\",\" or \"", std::string(1, closer), "\""));
    }
    return absl::OkStatus();
  }

  // Gives the bracket that closes it.
  std::optional<char> open_bracket() {
    if (take('(')) return ')';
    return take('[') ? std::optional(']') : std::nullopt;
  }

  char peek() {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return rest_.empty() ? kEnd : rest_[0];
  }

  bool take(char wanted) {
    if (peek() != wanted) return false;
    return wanted == kEnd ? rest_.empty() : absl::ConsumePrefix(&rest_, {&wanted, 1});
  }

  absl::string_view word() {
    peek();
    return rest_.substr(0, rest_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_+-"));
  }

  bool take_word(absl::string_view wanted) { return word() == wanted && absl::ConsumePrefix(&rest_, wanted); }

  bool take_key(absl::string_view key) {
    const absl::string_view before = rest_;
    if (take_word(key) && take('=')) return true;
    rest_ = before;
    return false;
  }

  absl::Status expected(const std::string& what) {
    peek();
    const std::string rest = text_.substr(text_.size() - rest_.size());
    return absl::InvalidArgumentError(absl::StrCat("placements \"", text_, "\": expected ", what, " at ",
                                                   rest.empty() ? "the end" : absl::StrCat("\"", rest, "\""), "."));
  }

  const std::string text_, lowered_;
  absl::string_view rest_;  // Of lowered_.
};

}  // namespace

absl::StatusOr<Placements> parse_placements(std::string_view text) { return Parser(text).placements(); }

std::string to_string(const Placement& placement) {
  if (const auto* partial = std::get_if<Partial>(&placement)) return "P(" + to_string(partial->reduce) + ")";
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr) return "R";
  std::string text = absl::StrCat("S(", shard->dim);
  if (!shard->sizes.empty()) absl::StrAppend(&text, ",sizes=", to_string(shard->sizes));
  if (shard->block != 1) absl::StrAppend(&text, ",block=", shard->block);
  if (!shard->segments.empty()) absl::StrAppend(&text, ",segments=", to_string(shard->segments));
  if (shard->order != 0) absl::StrAppend(&text, ",order=", shard->order);
  return text + ")";
}

std::string to_string(const Placements& placements) {
  if (placements.empty()) return "()";
  return absl::StrJoin(placements, ",", [](std::string* out, const Placement& one) { *out += to_string(one); });
}

std::ostream& operator<<(std::ostream& out, const Placement& placement) { return out << to_string(placement); }
std::ostream& operator<<(std::ostream& out, const Placements& placements) { return out << to_string(placements); }

}  // namespace meshcomm
