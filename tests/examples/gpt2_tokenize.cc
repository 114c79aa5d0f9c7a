// gpt2_tokenize MODEL: prints a line of token ids for each text on standard input. The byte 0xFF, which is never in
// UTF-8, ends a text.
#include <iostream>

#include "absl/strings/str_join.h"
#include "examples/gpt2/tokenizer.h"

int main(int argc, char** argv) {
  const gpt2::Tokenizer tokenizer = gpt2::Tokenizer::load(argv[argc - 1]).value();
  for (std::string text; std::getline(std::cin, text, '\xFF');) {
    std::cout << absl::StrJoin(tokenizer.encode(text).value(), " ") << '\n';
  }
}
