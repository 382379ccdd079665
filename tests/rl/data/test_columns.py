"""Columns that are part of the question, and the prompt template over them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.data.rows import read_rows
from lockstep.rl.errors import UserError
from tests.rl.data.test_files import jsonl, parquet, table


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("columns") / "data"

    def save_and_read(records, template=None, save=jsonl, **keys):
        content = save(records)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(str(path), prompt_template=template, **keys)

    return save_and_read


PARTS = [
    "picture",
    "image_1",
    "audio",
    "video_path",
    "context",
    "input",
    "choices",
    "options",
    "passage",
    "opa",
    "text",
    "sql_context",
    "dialogue",
]


@pytest.mark.parametrize("save", [jsonl, table, parquet])
@pytest.mark.parametrize("column", PARTS)
def test_a_part_of_the_question_is_not_dropped_unless_the_user_says_so(read, save, column):
    records = [{"question": "Find x.", column: ""}, {"question": "Find y.", column: "more"}]
    with pytest.raises(UserError, match=rf"[23] has '{column}', which would not reach.*template '\{{question\}}'"):
        read(records, save=save)
    with pytest.raises(UserError, match="would not reach the model"):
        read(records, save=save, prompt_key="question")
    with pytest.raises(UserError, match=rf"\{{{column}:omit\}}"):
        read(records, "Q: {question}", save)
    assert read(records, "{question}", save)[1].prompt == "Find y."
    assert read(records, f"Q: {{question}}{{{column}:omit}}", save)[1].prompt == "Q: Find y."


def test_a_text_column_that_holds_the_whole_example_is_no_part_of_the_question(read):
    assert read([{"prompt": "Find x.", "text": "Q: Find x. A: 3"}])[0].prompt == "Find x."


@pytest.mark.parametrize(
    "extra",
    [
        {"A": "1", "B": "2", "C": "3"},
        {"question": "What is it really?"},
        {"choices": {"label": ["A"], "text": ["red"]}},
        {"video": {"bytes": "AAAA", "path": None}},
    ],
)
def test_a_part_that_only_a_later_row_has_is_noticed(read, extra):
    with pytest.raises(UserError, match=r"line 2 has .* would not reach the model"):
        read([{"prompt": "Solve it."}, {"prompt": "Solve it."} | extra])


def test_the_template_that_the_refusal_suggests_works(read):
    records = [{"question": "Who?", "choices": ["Ann", "Bo"], "context": "Ann ran.", "photo": "a.png"}]
    with pytest.raises(UserError) as refusal:
        read(records)
    suggested = str(refusal.value).split("--prompt-template '")[1].partition("'")[0]
    assert read(records, suggested)[0].prompt == "Ann ran.\n\nWho?\n\nA. Ann\nB. Bo"


@pytest.mark.parametrize("save", [jsonl, parquet])
@pytest.mark.parametrize(
    "extra",
    [
        {"context": None, "images": [], "input": " ", "system": "", "image": {"bytes": None, "path": None}},
        {"context": "Ann  ran.", "choices": ["Ann", "Bo"], "question": "Who?"},
        {"problem": "two-sum", "A": "x", "solution": "She did.", "extra_info": {"context": "for the reward"}},
    ],
)
def test_columns_that_are_empty_repeated_or_for_the_reward_are_harmless(read, save, extra):
    assert read([{"prompt": "Ann ran. Who? Ann or Bo"} | extra], save=save)[0].prompt == "Ann ran. Who? Ann or Bo"


@pytest.mark.parametrize(
    "text", ["<image>Find x.", "Find x.\n<image>", "In <image 1>, find x.", "<video>\nWhat moves?"]
)
def test_a_placeholder_for_a_picture_that_the_row_lacks_is_refused(read, text):
    for template in (None, "{prompt} Think."):
        with pytest.raises(UserError, match=r"in its prompt, and (no image|video and audio are not trained)"):
            read([{"prompt": [user(text)]}], template)
    assert read([{"prompt": text}], "{prompt}")[0].prompt == text


def test_a_question_about_html_is_no_placeholder(read):
    texts = ["What does <video> do?", "<audio> is for what?", "Fix it:\n<video>\n<source>\n</video>"]
    assert [row.prompt for row in read([{"prompt": text} for text in texts])] == texts


def test_a_file_of_media_is_never_put_in_the_prompt_as_text(read):
    with pytest.raises(UserError, match="names 'photo', which is not the images' column"):
        read([{"prompt": "Q", "photo": "a.png"}], "{photo} {prompt}")
    with pytest.raises(UserError, match="has a message with 'videos'"):
        read([{"prompt": [user("Q") | {"videos": ["a.mp4"]}]}])


@pytest.mark.parametrize(
    ("record", "template", "prompt"),
    [
        ({"prompt": "Q", "system": "S"}, None, [system("S"), user("Q")]),
        ({"prompt": [user("Q")], "System_Prompt": "S"}, None, [system("S"), user("Q")]),
        ({"prompt": [system("S"), user("Q")], "system": "S"}, None, [system("S"), user("Q")]),
        ({"prompt": "Q", "system": "S"}, "{prompt}!", [system("S"), user("Q!")]),
        ({"prompt": "Q", "system": "S"}, "{system} {prompt}", "S Q"),
        ({"prompt": "Q", "system": "S"}, "{prompt}", "Q"),
        ({"prompt": json.dumps(user("Q"))}, None, [user("Q")]),
    ],
)
def test_a_system_column_becomes_the_system_message(read, record, template, prompt):
    assert read([record], template)[0].prompt == prompt


def test_two_system_messages_that_differ_are_refused(read):
    with pytest.raises(UserError, match="has a system message, and other text in 'system'"):
        read([{"prompt": [system("S"), user("Q")], "system": "T"}])


RECORD = {"question": "Q", "a": 1, "b": 2.5, "answer": "7", "Full Name": "N", "info": {"level": "hard"}, "gap": None}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{question} Use \boxed{} or \boxed{answer}.", r"Q Use \boxed{} or \boxed{answer}."),
        (r"{prompt}: \frac{a}{b}, \frac{\sqrt[3]{a}}{b}, x^{n}", r"Q: \frac{a}{b}, \frac{\sqrt[3]{a}}{b}, x^{n}"),
        (r"{question} \boxed{{}} {{x}} \sqrt{{{a}}} \textbf{For {b}}", r"Q \boxed{} {x} \sqrt{1} \textbf{For 2.5}"),
        ('{question} {"k": {a}} {{"k": {{}}}} {1, 2} { {', 'Q {"k": 1} {"k": {}} {1, 2} { {'),
        (r"{a}{b}\n{question}\nNow \neq \nu \\n", "12.5\nQ\nNow \\neq \\nu \\\\n"),
        ("{QUESTION} {full name} {info.level}{gap}", "Q N hard"),
    ],
)
def test_a_template_fills_in_columns_and_keeps_latex(read, template, prompt):
    (row,) = read([RECORD], template)
    assert (row.prompt, row.label, row.metadata["question"]) == (prompt, "7", "Q")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{questoin}", "no 'questoin', which --prompt-template names.*Did you mean 'question'"),
        ("{context} {question}", "no 'context', which --prompt-template names"),
        ("{question.__class__}", "no 'question.__class__'"),
        ("{question!r}", "may be followed only by"),
        ("{question[0]}", "may be followed only by"),
        ("{{ question }}", r"Write \{question\} for that column"),
        (r"\boxed{question}", "names no column"),
        ("Level {info.level}", "has 'question', which would not reach the model"),
    ],
)
def test_a_template_with_a_slip_is_refused(read, template, message):
    with pytest.raises(UserError, match=message):
        read([RECORD], template)


@given(value=st.text("{}\\na question", min_size=1).filter(str.strip))
def test_a_cell_is_never_read_as_a_template(read, value):
    assert read([{"question": "Q", "context": value}], "{context}|{question}")[0].prompt == f"{value}|Q"


@pytest.mark.parametrize(
    ("choices", "field", "text"),
    [
        (["red", 2], "choices", "A. red\nB. 2"),
        ('["red", "blue"]', "choices", "A. red\nB. blue"),
        (["A)21", "B)22"], "choices", "A)21\nB)22"),
        (["1.5", "2.5"], "choices", "A. 1.5\nB. 2.5"),
        ({"text": ["red", "blue"], "label": ["1", "2"]}, "choices", "1. red\n2. blue"),
        ({"A": "red", "B": "blue"}, "choices", "A. red\nB. blue"),
        ({"choices": ["red", "blue"], "labels": [1, 0]}, "choices", "A. red\nB. blue"),
        (["red", "blue"], "choices:0", "0. red\n1. blue"),
    ],
)
def test_choices_are_listed_with_their_marks(read, choices, field, text):
    assert read([{"question": "Q", "choices": choices}], f"{{question}}\n{{{field}}}")[0].prompt == f"Q\n{text}"


def test_a_label_that_counts_lettered_choices_is_refused(read):
    records = [{"question": "Q", "choices": ["red", "blue"], "answer": 1}]
    with pytest.raises(UserError, match=r"has the label 1.*\{choices:0\}"):
        read(records, "{question} {choices}")
    assert read(records, "{question} {choices:0}")[0].prompt == "Q 0. red\n1. blue"


def test_a_template_rewrites_the_last_user_message(read):
    turns = [system("S"), user("1"), {"role": "assistant", "content": "2"}]
    assert read([{"messages": [*turns, user("3")]}], "{prompt}!", parquet)[0].prompt == [*turns, user("3!")]


def test_a_row_may_lack_a_context(read):
    rows = read([{"question": "Q"}, {"question": "Q", "context": "C "}, {"question": "Q"}], "{context}{question}")
    assert [row.prompt for row in rows] == ["Q", "C Q", "Q"]


def test_a_template_needs_no_prompt_column_and_no_empty_row(read):
    records = [{"instruction": "Add.", "input": "1 2"}]
    assert read(records, "{instruction} {input}", table)[0].prompt == "Add. 1 2"
    with pytest.raises(UserError, match="line 2 has an empty prompt"):
        read([*records, {"instruction": "", "input": None}], "Do: {instruction} {input}")


def test_the_digest_is_that_of_stored_runs_until_a_template_is_set(read):
    records = [{"question": "Q", "answer": "7"}]
    digests = [read(records, template).digest for template in (None, "{question}!", "{question}?")]
    assert digests[0] == "09f743e8a63f0a9057e96dbe8e7c0287"
    assert len(set(digests)) == 3
