import math

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.verify.perplexity import TEXT, Perplexity, measure_perplexity, text_tokens
from lockstep.rl.verify.tokenizer import tokenizer_problem


def sentencepiece_chat(folder, adds_start):
    """A tokenizer in the style of Llama 2's: it has a start token, and begins a text with a space."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT, "What is 0123456789?'"], trainer)
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    return ChatFormat(folder)


def test_a_uniform_guess_at_each_byte_costs_eight_bits(models):
    chat = ChatFormat(models("llama"))
    tokens = text_tokens(chat, 300)
    perplexity = measure_perplexity(chat, tokens, [-math.log(256)] * 299)
    assert chat.decode(tokens) == TEXT[:300]
    assert perplexity.per_token == pytest.approx(256)
    assert perplexity.bits_per_byte == pytest.approx(8)
    assert "8.00 bits per byte" in perplexity.problem


@pytest.mark.parametrize("adds_start", [False, True])
def test_the_text_begins_with_one_start_token_and_all_of_its_bytes_count(tmp_path, adds_start):
    chat = sentencepiece_chat(tmp_path, adds_start)
    tokens = text_tokens(chat, 10_000)
    assert tokens[0] == 1
    assert tokens.count(1) == 1
    assert measure_perplexity(chat, tokens, [-1.0] * (len(tokens) - 1)).num_bytes == len(" " + TEXT)
    assert tokenizer_problem(chat, tmp_path, vocab_size=300) is None


def test_a_tokenizer_that_changes_the_text_is_a_problem(tmp_path):
    sentencepiece_chat(tmp_path, adds_start=True)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    chat = ChatFormat(tmp_path)
    assert "does not give the built-in text back" in tokenizer_problem(chat, tmp_path, vocab_size=300)


@pytest.mark.parametrize(
    ("nats", "num_bytes", "passes"),
    [(700, 1400, True), (2000, 1400, False), (100, 20, True), (math.nan, 20, False), (math.inf, 1400, False)],
)
def test_enough_text_is_judged_by_its_bits_per_byte(nats, num_bytes, passes):
    assert (Perplexity(nats, num_bytes // 4, num_bytes).problem is None) == passes


def test_a_perplexity_too_large_for_a_float_is_printed():
    assert str(Perplexity(nats=1e6, num_tokens=10, num_bytes=40)).startswith("inf on 10 tokens")
