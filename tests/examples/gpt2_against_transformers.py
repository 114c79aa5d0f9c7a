"""gpt2_against_transformers.py BIN MODEL: examples/gpt2 must give the tokens that transformers gives."""

import random
import subprocess
import sys
import unittest

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

BIN, MODEL = sys.argv[1:]
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)

AWKWARD = [
    "",
    "  two  spaces,\ttabs\t\tand\r\nline ends \n\n ",
    "I'm sure they'Re DON'T we'll've 'sup ''s ’s",
    "3.14159 1,000,000 x²³ ½ Ⅻ ٣٤ 0x1F",
    "naïve nai\u0308ve Straße ǅ İı Ελληνικά русский",
    "日本語のテキスト、中文。한국어 ไทย हिन्दी עברית العربية",
    "👩\u200d👩\u200d👧 🇳🇿 👍🏽 ❤\ufe0f 𝔘𝔫𝔦",
    "a\u00a0b \u2003c \u3000 d \u180e e \u200bf \u2028g \x85h \ufeffi \u00ad",
    "\x00 \x01\x0b\x0c \x1c \x1d\x1e \x1f \x7f",
    "<|endoftext|>a <|endoftext|> b<|endoftext<|endoftext|>|>",
    "#version: 0.2 ## ### Ġ Ċ",
    "a" * 5000 + " " * 3000 + "=" * 2000 + "0" * 1000,
]
PROMPTS = [
    "The meaning of life is",
    "",
    'def größe(x):\n    """日本語 🙂"""\n    return',
    "".join(f"Rank {rank} sent {rank * rank} bytes to its neighbour. " for rank in range(30)),
]


def random_texts(count):
    chance = random.Random(0)
    letters = sorted(set("".join(AWKWARD))) + [" "] * 20
    words = " ".join(AWKWARD[:-1]).split(" ")
    for _ in range(count):
        yield "".join(chance.choices(letters, k=30))
        yield "".join(chance.choices(words + letters, k=12))
        yield TOKENIZER.decode(chance.choices(range(len(TOKENIZER)), k=12))


class AgainstTransformers(unittest.TestCase):
    def test_the_tokenizer(self):
        texts = AWKWARD + list(random_texts(2000))
        given = b"".join(text.encode() + b"\xff" for text in texts)
        lines = subprocess.check_output([f"{BIN}/gpt2_tokenize", MODEL], input=given).splitlines()
        for text, line in zip(texts, lines, strict=True):
            self.assertEqual([int(word) for word in line.split()], TOKENIZER.encode(text, verbose=False), ascii(text))

    def test_greedy_tokens_on_every_mesh(self):
        model = GPT2LMHeadModel.from_pretrained(MODEL)
        for prompt in PROMPTS:
            given = torch.tensor([TOKENIZER.encode(prompt or TOKENIZER.eos_token)])
            expected = model.generate(
                given,
                attention_mask=torch.ones_like(given),
                max_new_tokens=32,
                do_sample=False,
                pad_token_id=TOKENIZER.eos_token_id,
            )
            for pp, tp in [(1, 1), (1, 2), (2, 1), (2, 2), (1, 5)]:
                with self.subTest(prompt=prompt, pp=pp, tp=tp):
                    command = [f"{BIN}/meshcomm", "run", "-n", str(pp * tp), f"{BIN}/gpt2", "--model", MODEL, "--ids"]
                    command += ["--mesh", f"pp={pp},tp={tp}", "--tokens", "32", "--prompt", prompt]
                    printed = subprocess.check_output(command, timeout=120)
                    self.assertEqual([int(word) for word in printed.split()], expected[0].tolist())


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
