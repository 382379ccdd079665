import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.chat.byte_tokenizer import CHATML, write_byte_tokenizer
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.data.held_out import held_out_prompts
from lockstep.rl.data.prompts import PromptSet
from lockstep.rl.data.rows import read_rows
from lockstep.rl.errors import UserError
from lockstep.rl.seeds import derive_seed

MESSAGES = [{"role": "user", "content": "Q"}]
TEMPLATE_TOKENS = 19  # of ChatML around one message, a byte a token


@pytest.fixture(scope="module")
def prompt_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    write_byte_tokenizer(folder, 300)
    chatml = ChatFormat(folder)

    def build(prompts, max_tokens=40, chat=chatml, **columns):
        (folder / "f.jsonl").write_text("".join(json.dumps({"prompt": p} | columns) + "\n" for p in prompts))
        return PromptSet(read_rows(str(folder / "f.jsonl")), chat, max_tokens)

    return build


def texts(prompts):
    return [prompt.row.prompt for prompt in prompts]


@given(num_rows=st.integers(1, 9), counts=st.lists(st.integers(1, 12), min_size=1, max_size=4), seed=st.integers(0, 9))
def test_the_stream_fills_every_batch_and_sees_each_row_once_a_pass(prompt_set, num_rows, counts, seed):
    prompts = prompt_set(map(str, range(num_rows)))
    drawn = []
    position = 0
    for count in counts:
        batch, position = prompts.take(position, count, seed)
        drawn += batch
    assert drawn == prompts.take(0, sum(counts), seed)[0] and position == len(drawn) == sum(counts)
    passes = [drawn[i : i + num_rows] for i in range(0, len(drawn), num_rows)]
    assert all(len({prompt.row.prompt for prompt in one}) == len(one) for one in passes)


def test_long_prompts_are_skipped_and_counted_but_not_all_of_them(prompt_set):
    prompts, position = prompt_set(["short", "x" * 50]).take(0, 4, seed=0)
    assert [prompt.row.prompt for prompt in prompts] == ["short"] * 4 and position >= 7
    with pytest.raises(UserError, match="Raise --max-prompt-tokens"):
        prompt_set(["x" * 50]).take(0, 1, seed=0)


def test_a_rare_row_that_the_template_refuses_is_found_at_the_start(prompt_set, tmp_path):
    write_byte_tokenizer(tmp_path, 300, "{{ raise_exception('Who?') if messages[0].role == 'developer' }}" + CHATML)
    prompts = prompt_set([MESSAGES] * 500 + [[{"role": "developer", "content": "Q"}]], chat=ChatFormat(tmp_path))
    with pytest.raises(UserError, match=r"line 501: .*Who\?"):
        prompts.check_template()


def test_a_batch_larger_than_the_file_is_full_and_the_next_goes_on_from_it(prompt_set):
    prompts = replace(prompt_set("012"), shuffle=False)
    batch, position = prompts.take(0, 8, seed=0)
    assert texts(batch) == list("01201201") and texts(prompts.take(position, 1, seed=0)[0]) == ["2"]


def test_the_order_of_a_pass_is_fixed_by_the_seed(prompt_set):
    passes = [np.random.RandomState(derive_seed(5, "order", epoch) % 2**32).permutation(9) for epoch in (0, 1)]
    assert texts(prompt_set("012345678").take(0, 18, seed=5)[0]) == [str(i) for i in np.concatenate(passes)]


def test_a_pass_is_shuffled_once_however_many_batches_it_gives(prompt_set, monkeypatch):
    prompts = prompt_set(map(str, range(50)))
    seeds = []
    generator = np.random.RandomState
    monkeypatch.setattr(np.random, "RandomState", lambda seed: seeds.append(seed) or generator(seed))
    for position in range(0, 50, 5):
        prompts.take(position, 5, seed=123456)
    assert len(seeds) == 1


def test_a_large_file_of_long_prompts_is_refused_without_tokenizing_it_all(prompt_set, monkeypatch):
    monkeypatch.setattr("lockstep.rl.data.prompts.MAX_SKIPPED", 30)
    with pytest.raises(UserError, match=r"Nearly every prompt in .*f.jsonl has over 40 tokens"):
        prompt_set(["x" * 50] * 1000).take(0, 1, seed=0)


def test_a_rows_tools_reach_the_template(prompt_set, tmp_path):
    write_byte_tokenizer(tmp_path, 300, "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}")
    tools = json.dumps([{"type": "function", "function": {"name": "add"}}])
    assert prompt_set(["Q"], chat=ChatFormat(tmp_path), tools=tools).take(0, 1, seed=0)[0][0].rendered == "add"


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]], ids=["text", "messages"])
def test_the_survey_counts_rows_copies_and_long_prompts(prompt_set, wrap):
    prompts = prompt_set([wrap("x" * length) for length in [*range(1, 100), 1]], max_tokens=TEMPLATE_TOKENS + 90)
    survey = prompts.survey()
    assert str(survey) == (
        "f: 100 rows, 99 unique prompts; tokens: min 20, median 68, p95 113, max 118; 9 skipped as over 109; "
        "prompts from 'prompt', no labels"
    )
    assert json.loads(json.dumps(asdict(survey)))["is_estimate"] is False


def test_the_survey_names_the_columns_that_the_model_is_not_shown(prompt_set):
    survey = prompt_set(["Q"], label="1", system="Be brief.", hint="Add.").survey()
    assert str(survey).endswith("labels from 'label'; not shown to the model: 'hint'")


def test_a_huge_file_is_surveyed_from_a_fixed_sample_of_all_of_it(prompt_set):
    prompts = prompt_set(["short"] * 15_000 + ["x" * 50] * 5_000)
    survey = prompts.survey()
    assert (survey.num_rows, survey.num_unique, survey.num_measured, survey.is_estimate) == (20_000, 2, 2_000, True)
    assert survey.num_too_long == pytest.approx(5_000, rel=0.1) and survey == prompts.survey()
    assert "in a sample of 2,000" in str(survey) and "an estimated" in str(survey)


def test_a_few_very_long_prompts_are_sampled_too(prompt_set, monkeypatch):
    monkeypatch.setattr("lockstep.rl.data.prompts.MAX_SURVEY_CHARACTERS", 3_000)
    survey = prompt_set(["x" * 100] * 60).survey()
    assert (survey.num_measured, survey.num_too_long, survey.is_estimate) == (30, 60, True)


@pytest.mark.parametrize(
    ("max_positions", "advice"),
    [
        (200, r"has 89\. Pass --max-prompt-tokens 89\.$"),
        (100, "the model has 100 positions. Pass --max-prompt-tokens 89 --max-new-tokens 11,"),
        (89, "which the model's 89 positions do not allow"),
    ],
)
def test_an_evaluation_with_a_long_prompt_is_refused_with_the_limit_for_all_files(prompt_set, max_positions, advice):
    sets = {"a": prompt_set(["short", "x" * 50]), "b": prompt_set(["x" * 60, "x" * 70])}
    with pytest.raises(UserError, match=f"3 of 4 evaluation prompts have over 40 tokens.*line 2.*{advice}"):
        held_out_prompts(sets, max_positions, max_new_tokens=20)
    raised = {name: replace(one, max_tokens=89) for name, one in sets.items()}
    assert [len(prompts) for prompts in held_out_prompts(raised, 200, max_new_tokens=20).values()] == [2, 2]


def test_a_huge_row_is_never_tokenized_whole(prompt_set, monkeypatch):
    prompts = prompt_set(["short", "word " * 400_000])
    sizes = []
    encode = prompts.chat.encode
    monkeypatch.setattr(prompts.chat, "encode", lambda text: sizes.append(len(text)) or encode(text))
    assert texts(prompts.take(0, 6, seed=0)[0]) == ["short"] * 6
    survey = prompts.survey()
    assert (survey.num_too_long, survey.is_estimate) == (1, False)
    assert "max about 1,999," in str(survey) or "max about 2,000," in str(survey)
    with pytest.raises(UserError, match=r"line 2, has about \d{7}, which the model's 4096 positions do not allow"):
        held_out_prompts({"a": prompts}, 4096, max_new_tokens=20)
    assert [size for size in sizes if size > 100] == [100_000] * 3


def test_a_long_prompt_that_fits_is_tokenized_whole(prompt_set, monkeypatch):
    monkeypatch.setattr("lockstep.rl.data.prompts.MAX_WHOLE_CHARACTERS", 100)
    (prompt,), _ = prompt_set(["x" * 3000], max_tokens=3000 + TEMPLATE_TOKENS).take(0, 1, seed=0)
    assert len(prompt.tokens) == 3000 + TEMPLATE_TOKENS


TEMPLATED = [
    "<|im_start|>system\nThink.<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nLet me see.",
    "Q<|im_end|>\n<|im_start|>assistant\nLet me solve this.\n<think>",
    "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>",
    "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n",
    "<s>[INST] Q [/INST] Sure",
    "[INST] Q [/INST]",
    "<|user|>\nQ</s>\n<|assistant|>\n",
    "Be brief.<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\n",
    "A conversation between User and Assistant.\nUser: Q\nAssistant: Let me solve this step by step.\n<think>",
    "\n\nHuman: Q\n\nAssistant:",
    "Below is an instruction.\n\n### Instruction:\nQ\n\n### Response:\n",
]
QUESTIONS = [
    "What does <|im_end|> mean?",
    "<|im_start|> and <|im_end|> are what?",
    "What follows <|im_start|>assistant",
    "Is this right? <|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nho<|im_end|>",
    "[INST] and [/INST] are from which model?",
    "Explain <|user|> and <|assistant|>",
    "Summarize:\nUser: hi\nAssistant: hello",
    "A conversation between User and Assistant. Reason in <think>",
]


@pytest.mark.parametrize("text", TEMPLATED)
@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]], ids=["text", "messages"])
def test_a_row_that_is_templated_already_is_refused_wherever_it_lies(prompt_set, wrap, text):
    with pytest.raises(UserError, match="line 31: The text holds chat markup already"):
        prompt_set([wrap("Q")] * 30 + [wrap(text)]).check_template()


def test_a_question_about_markup_is_only_a_question(prompt_set):
    prompts = replace(prompt_set(QUESTIONS, max_tokens=200), shuffle=False)
    prompts.check_template()
    for prompt in prompts.take(0, len(QUESTIONS), seed=0)[0]:
        assert [token for token in prompt.tokens if token > 255] == [257, 258, 257]
        assert prompts.chat.decode(prompt.tokens) == prompt.rendered
        assert f"user\n{prompt.row.prompt}<|im_end|>" in prompt.rendered


@pytest.mark.parametrize(("before", "after"), [("<ask>", "</ask><say>"), ("Frage: ", "\\nAntwort:")])
def test_a_row_in_the_models_own_unusual_markup_is_refused(prompt_set, tmp_path, before, after):
    write_byte_tokenizer(tmp_path, 300, f"{{{{ '{before}' + messages[0].content + '{after}' }}}}")
    chat = ChatFormat(tmp_path)
    with pytest.raises(UserError, match="line 2: The text holds chat markup"):
        prompt_set([f"{before} is what?", chat.render("Q")], chat=chat).check_template()


def test_without_a_chat_template_a_prompt_is_raw_and_keeps_its_special_tokens(prompt_set, tmp_path):
    write_byte_tokenizer(tmp_path, 300, "")
    prompts = prompt_set([TEMPLATED[1]], chat=ChatFormat(tmp_path))
    prompts.check_template()
    (prompt,), _ = prompts.take(0, 1, seed=0)
    assert [token for token in prompt.tokens if token > 255] == [257, 258, 257]


def test_a_message_that_the_template_passes_over_is_refused(prompt_set, tmp_path):
    write_byte_tokenizer(tmp_path, 300, CHATML.replace("in messages", "in messages if message.role != 'system'"))
    with pytest.raises(UserError, match="line 1: The chat template leaves out the system message"):
        prompt_set(["Q"], chat=ChatFormat(tmp_path), system="Be brief.").check_template()


def test_a_character_that_the_tokenizer_lacks_is_refused_in_a_row_and_marked_in_an_observation(prompt_set, tmp_path):
    write_byte_tokenizer(tmp_path, 300)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace('"~"', '"unused"'))
    chat = ChatFormat(tmp_path)
    prompt_set(["a", "é"], chat=chat).check_template()
    with pytest.raises(UserError, match="line 2: The model's tokenizer has no token for '~'"):
        prompt_set(["a", "a ~ b"], chat=chat).check_template()
    assert "a ? b" in chat.decode(chat.observation([{"role": "user", "content": "a ~ b"}], after=258))
