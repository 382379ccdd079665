import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl.chat import ChatFormat, write_byte_tokenizer
from rl.collect import requests_for
from rl.data import PromptSet, read_rows
from rl.errors import UserError
from rl.samples import Row

MESSAGES = [{"role": "user", "content": "Q"}]


def rows_of(tmp_path, content, **keys):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else "".join(json.dumps(r) + "\n" for r in content).encode())
    return read_rows(path, **keys)


@pytest.fixture(scope="module")
def chat(models):
    return ChatFormat(models("text"))


def prompt_set(chat, texts, max_tokens=40):
    return PromptSet([Row(text, None, {}, f"f, line {i}") for i, text in enumerate(texts)], chat, max_tokens)


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        ({"prompt": MESSAGES, "label": "7", "id": 1}, {}, (MESSAGES, "7", {"id": 1})),
        ({"question": "Q", "answer": "3 + 4\n#### 7"}, {}, ("Q", "7", {})),
        ({"prompt": "Q", "reward_model": {"ground_truth": 7}}, {}, ("Q", 7, {"reward_model": {"ground_truth": 7}})),
        ({"prompt": "Q"}, {}, ("Q", None, {})),
        ({"a": {"b": "Q"}, "c": 0}, {"prompt_key": "a.b", "label_key": "c"}, ("Q", 0, {"a": {"b": "Q"}})),
    ],
)
def test_the_usual_layouts(tmp_path, record, keys, expected):
    (row,) = rows_of(tmp_path, [record], **keys)
    assert (row.prompt, row.label, row.metadata) == expected


def test_a_bom_crlf_and_blank_lines_change_nothing(tmp_path):
    rows = rows_of(tmp_path, '\ufeff{"prompt": "a\u2028"}\r\n\r\n{"prompt": "é"}'.encode())
    assert [row.prompt for row in rows] == ["a\u2028", "é"] and rows[1].source.endswith("line 3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no rows"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2 is not JSON"),
        (b'{"prompt": "\xe9"}', "line 1 is not JSON"),
        (b"[1]", "line 1 is a list"),
        ([{"text": "a"}], "no prompt column among text"),
        ([{"prompt": "a", "label": 1}, {"prompt": "b"}], "line 2 has no 'label'"),
        ([{"prompt": " "}], "prompt is empty"),
        ([{"prompt": 5}], "must be text or a list of messages"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "other than text"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, content)


def test_raw_gsm8k_needs_no_keys(real):
    rows = read_rows(real / "data/gsm8k/test.jsonl")
    assert (len(rows), rows[0].label, rows[146].label) == (1319, "18", "2,125")


@given(num_rows=st.integers(1, 9), counts=st.lists(st.integers(1, 12), min_size=1, max_size=4), seed=st.integers(0, 9))
def test_the_stream_fills_every_batch_and_sees_each_row_once_a_pass(chat, num_rows, counts, seed):
    prompts, drawn, position = prompt_set(chat, map(str, range(num_rows))), [], 0
    for count in counts:
        batch, position = prompts.take(position, count, seed)
        drawn += batch
    assert drawn == prompts.take(0, sum(counts), seed)[0] and position == len(drawn) == sum(counts)
    passes = [drawn[i : i + num_rows] for i in range(0, len(drawn), num_rows)]
    assert all(len({prompt.row.prompt for prompt in one}) == len(one) for one in passes)


def test_long_prompts_are_skipped_and_counted_but_not_all_of_them(chat):
    prompts, position = prompt_set(chat, ["short", "x" * 50]).take(0, 4, seed=0)
    assert [prompt.row.prompt for prompt in prompts] == ["short"] * 4 and position >= 7
    with pytest.raises(UserError, match="Raise --max-prompt-tokens"):
        prompt_set(chat, ["x" * 50]).take(0, 1, seed=0)


def test_every_sample_has_its_own_seed_and_keeps_it(chat):
    prompts = prompt_set(chat, ["same"] * 4).all()

    def seeds(run_seed):
        return [request.seed for step in (1, 2) for request in requests_for(prompts, 8, (run_seed, step))]

    assert len({*seeds(0), *seeds(1)}) == 128
    assert seeds(0)[0] == 3164724051129445472  # stored runs resume with these seeds, so they may never change


def test_a_rare_row_that_the_template_refuses_is_found_at_the_start(tmp_path):
    write_byte_tokenizer(tmp_path, 300, "{{ raise_exception('Who?') if messages[0].role == 'human' else 'fine' }}")
    prompts = prompt_set(ChatFormat(tmp_path), [MESSAGES] * 500 + [[{"role": "human", "content": "Q"}]])
    with pytest.raises(UserError, match=r"line 500: .*Who\?"):
        prompts.check_template()
