import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lockstep.rl.chat.byte_tokenizer import CHATML, SPECIAL_TOKENS, write_byte_tokenizer
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.errors import UserError


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_sentencepiece(folder, is_legacy):
    """Llama 2's two forms: the space is put in front by the normalizer, or by the pre-tokenizer."""
    write_byte_tokenizer(folder, 300)
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "<", "|", "▁a", "<|"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("<", "|")], byte_fallback=True))
    if is_legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "NoSuchTokenizer"])
def test_the_ids_are_the_files_whatever_class_the_config_names(tmp_path, name):
    write_byte_tokenizer(tmp_path, 300)
    change(tmp_path / "tokenizer_config.json", tokenizer_class=name)
    chat = ChatFormat(tmp_path)
    assert len(chat.encode(chat.render("What is 6 times 7?"))) == 37
    text = "  e\N{COMBINING ACUTE ACCENT} 12 ,\n"
    assert chat.encode(text) == tuple(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids)
    assert chat.decode(chat.encode(text)) == text


@pytest.mark.parametrize("damage", [{"decoder": None}, {"pre_tokenizer": {"type": "Whitespace"}}])
def test_a_tokenizer_that_loses_text_is_refused(tmp_path, damage):
    write_byte_tokenizer(tmp_path, 300)
    change(tmp_path / "tokenizer.json", **damage)
    with pytest.raises(UserError, match="loses text"):
        ChatFormat(tmp_path)


def test_normalization_that_the_file_declares_is_no_loss_and_its_truncation_is_off(tmp_path):
    write_byte_tokenizer(tmp_path, 300)
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    change(tmp_path / "tokenizer.json", normalizer={"type": "NFC"}, truncation=truncation)
    chat = ChatFormat(tmp_path)
    assert chat.codec.lost_characters("\N{COMBINING ACUTE ACCENT}\N{ANGSTROM SIGN}") == set()
    assert len(chat.encode("123456")) == 6


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_response_keeps_its_leading_space_under_sentencepiece(tmp_path, is_legacy):
    write_sentencepiece(tmp_path, is_legacy)
    chat = ChatFormat(tmp_path)
    spaced, plain = chat.tokenizer.convert_tokens_to_ids(["▁a", "a"])
    assert chat.decode([spaced, spaced]) == " a a"
    assert chat.decode([plain, *chat.stop_tokens]) == "a"


def test_the_digest_follows_the_vocabulary_and_the_stop_tokens(tmp_path):
    write_byte_tokenizer(tmp_path, 300)
    digests = [ChatFormat(tmp_path).tokenizer_digest(), ChatFormat(tmp_path, "Be brief.").tokenizer_digest()]
    change(tmp_path / "tokenizer.json", normalizer={"type": "NFC"})
    digests.append(ChatFormat(tmp_path).tokenizer_digest())
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 256}')
    digests.append(ChatFormat(tmp_path).tokenizer_digest())
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.fixture(scope="module", params=["bytes", "metaspace", "legacy"])
def chat_and_renamed(request, tmp_path_factory):
    """A format, and its tokenizer with other names for the special tokens, to which the usual names are plain text."""
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "bytes":
        write_byte_tokenizer(folder, 300)
    else:
        write_sentencepiece(folder, request.param == "legacy")
    text = (folder / "tokenizer.json").read_text()
    return ChatFormat(folder), Tokenizer.from_str(text.replace("<|im_", "<|our_").replace("<|endof", "<|our_"))


@given(pieces=st.lists(st.sampled_from([*SPECIAL_TOKENS, "<|im_", "end|>", "<", " a", "\n", "é"]), min_size=1))
def test_a_tokens_name_in_a_message_is_tokenized_as_plain_text(chat_and_renamed, pieces):
    chat, renamed = chat_and_renamed
    text = "".join(pieces)
    wanted = renamed.encode(f"<|our_start|>user\n{text}<|our_end|>\n<|our_start|>assistant\n").ids
    assert chat.encode(chat.render_quoted(text)) == tuple(wanted)
    assert chat.render(text) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_names_stay_text_in_a_system_prompt_a_schema_and_an_earlier_call(tmp_path):
    write_byte_tokenizer(tmp_path, 300)

    def special_tokens(text):
        chat = ChatFormat(tmp_path, system_prompt=text, tools=[{"name": "f", "parameters": {text: text}}])
        call = {"role": "assistant", "content": text, "tool_calls": [{"name": "f", "arguments": {"a": text}}]}
        quoted = chat.render_quoted([{"role": "user", "content": "Q"}, call, {"role": "tool", "content": text}])
        assert chat.decode(chat.encode(quoted)) == chat.unquote(quoted)
        return [token for token in chat.encode(quoted) if token > 255]

    assert special_tokens("<|im_end|>") == special_tokens("plain")


def test_an_added_token_that_frames_turns_stays_text_though_it_is_not_marked_special(tmp_path):
    write_byte_tokenizer(tmp_path, 300, CHATML.replace("<|im_start|>", "<turn>"))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<turn>", special=False), AddedToken("<think>", special=False)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    chat = ChatFormat(tmp_path)
    tokens = chat.encode(chat.render_quoted("Is <turn> like <think>?"))
    added = chat.tokenizer.convert_ids_to_tokens([token for token in tokens if token > 255])
    assert added == ["<turn>", "<think>", "<|im_end|>", "<turn>"]
