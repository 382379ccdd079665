import csv
import datetime
import decimal
import gc
import gzip
import io
import json
import pickle
import time
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.large_data import records, write
from lockstep.rl.data.records import MAX_DEPTH, MAX_ROW_SIZE
from lockstep.rl.data.rows import read_rows
from lockstep.rl.errors import UserError

MESSAGES = [{"role": "user", "content": "Q"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "number"}}}}}
CLEAN = [
    {"prompt": 'Is "café", or thé; 2 €?', "label": "025", "topic": "a"},
    {"prompt": "Two\nlines\u2028\tand 😀", "label": "1,5", "topic": ""},
    {"prompt": "question", "label": "[1, 2]", "topic": "c"},
]


def jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def table(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else pa.table(rows), sink, **options)
    return sink.getvalue()


def contents(rows):
    return [(row.prompt, row.label, row.metadata) for row in rows]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def save_and_read(content, name="data.jsonl", **keys):
        content = jsonl(content) if isinstance(content, list) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(str(folder / name), **keys)

    return save_and_read


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        ({"prompt": MESSAGES, "label": "7", "metadata": {"a": 1}}, {}, (MESSAGES, "7", {"metadata": {"a": 1}})),
        ({"messages": MESSAGES, "label": "7"}, {}, (MESSAGES, "7", {})),
        ({"question": "Q", "answer": "3 + 4\n#### 7"}, {}, ("Q", "7", {})),
        ({"question": "Q", "answer": "3 + 4\n#### 7"}, {"label_key": "answer"}, ("Q", "3 + 4\n#### 7", {})),
        ({"prompt": "Q", "reward_model": {"ground_truth": 7}}, {}, ("Q", 7, {"reward_model": {"ground_truth": 7}})),
        ({"prompt": "Q", "reward_model.ground_truth": 7}, {}, ("Q", 7, {})),
        ({"prompt": "Q"}, {}, ("Q", None, {})),
        ({"Problem": "Q", "ANSWER": 7, "ID": 1}, {}, ("Q", 7, {"ID": 1})),
        ({"a": {"b": "Q"}, "c": 0}, {"prompt_key": "a.b", "label_key": "c"}, ("Q", 0, {"a": {"b": "Q"}})),
        ({"prompt": json.dumps(MESSAGES), "Tools": json.dumps([TOOL])}, {}, (MESSAGES, None, {"tools": [TOOL]})),
        ({"prompt": "[1, 2] or [3]?", "tools": ""}, {}, ("[1, 2] or [3]?", None, {})),
    ],
)
@pytest.mark.parametrize("save", [jsonl, parquet])
def test_the_usual_layouts(read, save, record, keys, expected):
    assert contents(read(save([record]), **keys)) == [expected]


REAL = {
    "data/gsm8k/test.jsonl": (1319, "question", "answer", "18"),
    "data/gsm8k/train.jsonl": (7473, "question", "answer", "72"),
    "data/math500/math500_test.json": (500, "problem", "answer", r"\left( 3, \frac{\pi}{2} \right)"),
    "data/verl/amc.jsonl": (83, "problem", "answer", 142.0),
    "data/verl/gsm8k_test.parquet": (1319, "prompt", "reward_model.ground_truth", "18"),
    "data/verl/math500_deepscaler.parquet": (
        500,
        "prompt",
        "reward_model.ground_truth",
        r"\left( 3, \frac{\pi}{2} \right)",
    ),
    "rebuilt/miles_layout/math500.jsonl": (500, "prompt", "label", r"\left( 3, \frac{\pi}{2} \right)"),
}


def test_every_real_prompt_file_needs_no_keys(real):
    paths = [*real.glob("data/*/*"), *real.glob("rebuilt/miles_layout/*")]
    found = {str(path.relative_to(real)): read_rows(str(path)) for path in paths if "_answers" not in path.name}
    assert {name: (len(r), r.layout.prompt_key, r.layout.label_key, r[0].label) for name, r in found.items()} == REAL
    assert all(rows.first_unusable_label() is None for rows in found.values())
    raw, verl = ([row.label for row in found[f"data/{n}"]] for n in ("gsm8k/test.jsonl", "verl/gsm8k_test.parquet"))
    assert raw[146] == "2,125" and [label.replace(",", "") for label in raw] == verl


def with_header(header, text):
    return header + "\n" + text.partition("\n")[2]


TEXTS = {
    "lines.jsonl": jsonl(CLEAN),
    "unfinished.jsonl": jsonl(CLEAN).rstrip(),
    "blank_lines.jsonl": "\n \n" + jsonl(CLEAN).replace("\n", "\n\n"),
    "joined.jsonl": jsonl(CLEAN[:1]) + "\ufeff" + jsonl(CLEAN[1:]),
    "commas.jsonl": jsonl(CLEAN).replace("\n", ",\n"),
    "array.jsonl": json.dumps(CLEAN),
    "pretty_objects.jsonl": jsonl(CLEAN, indent=2),
    "lines.json": jsonl(CLEAN),
    "pretty_array.json": json.dumps(CLEAN, indent=4),
    "lines.txt": jsonl(CLEAN),
    "plain.csv": table(CLEAN),
    "quoted.csv": table(CLEAN, quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(CLEAN, delimiter=";"),
    "tabs.csv": table(CLEAN, delimiter="\t"),
    "tabs.tsv": table(CLEAN, delimiter="\t"),
    "declared.csv": "sep=;\n" + table(CLEAN, delimiter=";"),
    "title.csv": "Sums, week 3\n\n" + table(CLEAN),
    "padded_title.csv": "Sums, week 3;;\n;;\n" + table(CLEAN, delimiter=";"),
    "title_like_a_column.csv": "Problem\n" + table(CLEAN, delimiter=";"),
    "blank_rows.csv": table(CLEAN).replace(",a\n", ",a\n\n,,\n") + ",,\n",
    "joined.csv": table(CLEAN[:1]) + "\ufeff" + table(CLEAN[1:]),
    "headers.csv": with_header(" PROMPT ,Label, topic ", table(CLEAN)),
    "spaced.csv": jsonl([list(CLEAN[0])])[1:-2]
    + "\n"
    + "".join(", ".join('"' + cell.replace('"', '""') + '"' for cell in row.values()) + "\n" for row in CLEAN),
    "index.csv": table([{"": index} | row for index, row in enumerate(CLEAN)]),
    "index_twice.csv": table([{"": index, "Unnamed: 0": index} | row for index, row in enumerate(CLEAN)]),
    "empty_column.csv": table([row | {"": ""} for row in CLEAN]),
}
SAVINGS = [
    str.encode,
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r").encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: text.encode("utf-16-be"),
    lambda text: gzip.compress(text.encode()),
]


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_gives_the_same_rows_however_it_was_saved(read, name):
    saved = [read(save(TEXTS[name]), name) for save in SAVINGS]
    for rows in saved:
        assert contents(rows) == [(row["prompt"], row["label"], {"topic": row["topic"]}) for row in CLEAN]
    assert len({rows.digest for rows in saved}) == 1


CELLS = st.text(st.sampled_from("ab ,;|\t\"'\n\\é[]{}"), max_size=8)


@given(st.lists(st.fixed_dictionaries({"prompt": CELLS.filter(str.strip), "label": CELLS}), min_size=1, max_size=6))
def test_every_format_gives_back_what_was_written(read, rows):
    forms = [jsonl(rows), json.dumps(rows), jsonl(rows, indent=1), parquet(rows, row_group_size=2)]
    for content in forms + [table(rows, delimiter=delimiter) for delimiter in ",;\t"]:
        assert contents(read(content, "data")) == [(row["prompt"], row["label"], {}) for row in rows]


@pytest.mark.parametrize("save", [jsonl, json.dumps, lambda rows: json.dumps(rows, indent=1)])
def test_json_that_is_longer_than_a_row_may_be_is_read_in_pieces_to_the_same_rows(read, monkeypatch, save):
    records = [{"prompt": "x" * size, "label": [size, None]} for size in range(1, 100)]
    whole = read(save(records))
    for limit in range(160, 200):
        monkeypatch.setattr("lockstep.rl.data.formats.MAX_ROW_SIZE", limit)
        monkeypatch.setattr("lockstep.rl.data.json_format.MAX_ROW_SIZE", limit)
        pieced = read(save(records))
        assert (list(pieced), pieced.digest) == (list(whole), whole.digest)


def test_spaces_after_separators_are_skipped_though_quoted_cells_have_none(read):
    (row,) = read('id, prompt, label\n1,"a, b", 7\n', "data.csv")
    assert (row.prompt, row.label) == ("a, b", "7")


def test_csv_cells_may_hold_json(read):
    cells = {"prompt": MESSAGES, "reward_model": {"ground_truth": 7}, "tools": [TOOL], "Metadata": {"id": 1}}
    (row,) = read(table([{name: json.dumps(value) for name, value in cells.items()}]), "data.csv")
    assert (row.prompt, row.label, row.tools, row.metadata["metadata"]) == (MESSAGES, 7, [TOOL], {"id": 1})


def test_json_numbers_are_exact_and_nan_is_missing(read):
    rows = read([{"prompt": "a", "label": 10**30 + 1}, {"prompt": "b", "label": float("nan")}])
    assert [row.label for row in rows] == [10**30 + 1, None]


def test_parquet_values_become_plain_json(read):
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    turns = [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    other = {
        "type": "function",
        "function": {"name": "now", "parameters": {"properties": {"zone": {"type": "string"}}}},
    }
    columns = {
        "prompt": [turns],
        "tools": [[TOOL, other]],
        "label": [decimal.Decimal("0.10")],
        "day": [datetime.date(2024, 2, 29)],
        "nested": pa.array([{"at": [1]}], pa.struct({"at": pa.list_(pa.timestamp("ns"))})),
        "bytes": [[b"text", b"\xff"]],
        "score": [float("nan")],
        "kind": pa.array(["a"]).dictionary_encode(),
        "map": pa.array([[(1, 2.5)]], pa.map_(pa.int8(), pa.float32())),
        "pair": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        "__index_level_0__": [5],
    }
    (row,) = read(parquet(columns), "data.parquet")
    assert (row.prompt, row.label) == ([turns[0], turns[1] | {"content": ""}, turns[2]], "0.10")
    assert row.metadata == {
        "tools": [TOOL, other],
        "day": "2024-02-29",
        "nested": {"at": ["1970-01-01 00:00:00.000000001"]},
        "bytes": ["text", "/w=="],
        "score": None,
        "kind": "a",
        "map": {"1": 2.5},
        "pair": [1, 2],
    }
    assert pickle.loads(pickle.dumps(row)) == row


def nested(depth):
    return '{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n"


GOOD = '{"prompt": "a"}\n'
BAD_FILES = [
    ("jsonl", "", "has no rows"),
    ("jsonl", "\ufeff\r\n", "has no rows"),
    ("json", "[]", "has no rows"),
    ("csv", "prompt,label\n", "has no rows"),
    ("parquet", parquet({"prompt": pa.array([], pa.string())}), "has no rows"),
    ("jsonl", GOOD + '\n{"prompt": ', "line 3 is not JSON"),
    ("jsonl", GOOD * 9000 + "{'prompt': 'b'}", "line 9001 is not JSON .*double quotes"),
    ("jsonl", GOOD + '{"prompt": "b"\n' + GOOD, "line 2 is not JSON"),
    ("jsonl", GOOD + "[1]", "line 2 is not a JSON object"),
    ("jsonl", GOOD + '{"prompt": "\\ud83d"}', "line 2 holds half of a surrogate pair"),
    ("jsonl", GOOD + '{"prompt": "a", "n": ' + "9" * 5000 + "}", "line 2 holds a number with too many digits"),
    ("jsonl", GOOD + nested(MAX_DEPTH + 1), "line 2 is nested deeper than the limit of 64"),
    ("jsonl", GOOD + nested(200_000), "line 2 is nested deeper"),
    ("json", "[\n" + nested(200_000) + "]", "line 2 is nested deeper"),
    ("json", '[\n{"prompt": "a"},\n{"prompt":\n b}]', "line 4 is not JSON"),
    ("json", '[\n{"prompt": "a"},', "line 2 ends the file inside its array"),
    ("json", json.dumps([{"prompt": "a"}] * 9000 + [{"prompt": ""}]), r"line 1 \(row 9001\) has an empty prompt"),
    ("json", '{"prompt": {"0": "a"}}', 'orient="records"'),
    ("jsonl", GOOD.encode() * 9000 + b'{"prompt": "\xe9"}', "line 9001 is not UTF-8"),
    ("csv", "prompt\ncafé".encode("cp1252"), "line 2 is not UTF-8.*CSV UTF-8"),
    ("csv", "prompt\ra\ré".encode("mac-roman"), "line 3 is not UTF-8"),
    ("jsonl", GOOD.encode() + GOOD.encode("utf-16-le"), "line 2 has a zero byte"),
    ("jsonl", GOOD.encode("utf-16")[:-1], "line 1 is not UTF-16"),
    ("jsonl.gz", gzip.compress(GOOD.encode())[:-5], "damaged gzip"),
    ("parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ("xlsx", b"PK\x03\x04\x14\0", "Excel workbook"),
    ("jsonl", "<!DOCTYPE html>", "web page"),
    ("parquet", parquet(CLEAN)[:-20], "cannot be read as Parquet"),
    ("parquet", parquet([{"prompt": "a"}] * 600 + [{"prompt": None}]), "row 601 has an empty prompt"),
    ("csv", 'prompt,label\n"a\nb",1\nc, d,2\n', "line 4 has 3 cells, and the header on line 1 has 2"),
    ("csv", "Title\nprompt,label\na\n", "line 3 has 1 cells, and the header on line 2 has 2"),
    ("csv", 'prompt,label\n"a,1\n"b",2\n', "line 2 has a quote that does not close"),
    ("csv", 'prompt,label\na,1\nb,"2\n', "line 3 has a quote that does not close"),
    ("csv", "prompt,label,\na,1,\nb, c,2\n", "line 3 fills a column with no name"),
    ("csv", "prompt,label,label\na,1,2\n", "line 1 names two columns 'label'"),
    ("csv", "Prompt,PROMPT\na,b\n", "both 'Prompt' and 'PROMPT'"),
    ("csv", "text,kind\na,question\nb,other\n", "no prompt column among text, kind"),
    ("csv", table([{"prompt": str(MESSAGES)}]), "line 2 has messages as text that is not JSON.*json.dumps"),
    ("jsonl", [{"prompt": "a", "label": 1}, {"prompt": "b"}], "line 2 has no 'label'"),
    ("jsonl", [{"prompt": "a"}, {"prompt": "b", "label": 1}], "line 2 has 'label', which the first row lacks"),
    ("jsonl", [{"prompt": " "}], "line 1 has an empty prompt"),
    ("jsonl", [{"prompt": []}], "line 1 has an empty prompt"),
    ("jsonl", [{"prompt": 5}], "must be text or a list of messages"),
    ("jsonl", [{"prompt": [{"from": "human", "value": "Q"}]}], "must be text or a list of messages"),
    ("jsonl", [{"prompt": [{"role": "user", "content": [{"type": "video"}]}]}], "other than text"),
    ("jsonl", [{"prompt": [*MESSAGES, {"role": "assistant", "content": "7"}]}], "ends with the assistant's answer"),
    ("jsonl", [{"prompt": [{"role": "assistant", "tool_calls": [5]}, *MESSAGES]}], "line 1 has tool_calls"),
    ("jsonl", [{"prompt": "a"}, {"prompt": "b", "tools": [{"type": "function"}]}], "line 2 has tools that must be"),
    ("jsonl", [{"prompt": "a", "tools": "add"}], "line 1 has tools as text that is not JSON"),
]


@pytest.mark.parametrize(("suffix", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_its_line_and_the_cause(read, suffix, content, message):
    with pytest.raises(UserError, match=message):
        read(content, f"data.{suffix}")


def test_a_misspelt_key_suggests_the_column(read):
    with pytest.raises(UserError, match=r"no 'lable', which --label-key names.*Did you mean 'label'"):
        read(CLEAN, label_key="lable")


def test_rows_at_the_limits_are_read(read):
    longest = "{" * (MAX_ROW_SIZE - len('{"prompt": ""}'))
    assert [row.prompt for row in read(nested(MAX_DEPTH) + jsonl([{"prompt": longest}]))] == ["a", longest]


@pytest.mark.parametrize("start", ['{"prompt": "a"}\n{"prompt": "', '[\n{"prompt": "', "prompt\n"])
def test_a_gigabyte_on_one_line_is_refused_before_it_is_read(read, start):
    packed = gzip.compress(start.encode()) + gzip.compress(b"x" * 10**6) * 1000
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 2 is over the limit of 16,000,000 characters"):
            read(packed, "data.gz")
        assert tracemalloc.get_traced_memory()[1] < 6 * MAX_ROW_SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("row_group_size", [1, 10])
def test_parquet_has_the_same_limit_on_a_row(read, row_group_size):
    content = parquet([{"prompt": "a"}] * 2 + [{"prompt": "x" * (MAX_ROW_SIZE + 1)}], row_group_size=row_group_size)
    with pytest.raises(UserError, match="row 3 is over the limit"):
        read(content, "data.parquet")


@pytest.mark.parametrize("label", [None, " ", True, float("inf"), [], ["a", ""], [["a"]], {"a": 1}])
def test_the_first_unusable_label_is_found(read, label):
    rows = read([{"prompt": "a", "label": value} for value in ("x", 0, 1.5, ["x", 2], label, None)])
    assert rows.first_unusable_label().source.endswith("line 5") and rows[:4].first_unusable_label() is None


def test_a_slice_has_its_own_rows_and_digest(read):
    rows = read([{"prompt": prompt} for prompt in "abcdef"])
    assert list(rows[1::2][::-1]) == list(rows)[1::2][::-1] and rows[:None].digest == rows.digest != rows[1:].digest


@pytest.mark.parametrize("save", [jsonl, table, parquet])
def test_the_digest_follows_every_value_and_name(read, save):
    renamed = [{key.replace("topic", "kind"): value for key, value in row.items()} for row in CLEAN]
    versions = [CLEAN, CLEAN, CLEAN[::-1], [*CLEAN[:2], CLEAN[2] | {"topic": "d"}], renamed]
    assert len({read(save(rows), "data").digest for rows in versions}) == 4


@pytest.mark.parametrize(
    ("content", "digest"),
    [
        (jsonl(CLEAN), "bbf34f0611c8a91ef6afe4677182975d"),
        (json.dumps(CLEAN, indent=2), "dd6dcbaffc719445cd3409c51d1a7d2b"),
        (table(CLEAN), "f436811f2775017c958a9ded2e370314"),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_the_digest_is_the_one_that_stored_runs_hold(read, content, digest):
    assert read(content, "data").digest == digest


def test_editing_the_file_does_not_change_rows_that_were_read(read):
    rows = read(CLEAN)
    read([{"prompt": "other"}])
    assert rows[2].prompt == "question"


def test_a_reward_that_edits_its_row_does_not_change_the_next_draw(read):
    rows = read([{"prompt": "a", "label": [1]}])
    rows[0].label.append(2)
    assert rows[0].label == [1]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_many_rows_cost_about_what_parsing_them_does_and_a_small_multiple_of_their_text(tmp_path, suffix):
    rows = list(records(10_000, as_messages=True))
    path = tmp_path / f"data.{suffix}"
    write(path, iter(rows))
    lines = jsonl(rows).splitlines()

    def cpu_seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    def cost_in_parsings():
        """Both take about as long, one after the other, so that the machine's load weighs on them alike."""
        parsing = cpu_seconds(lambda: all(map(json.loads, lines * 8))) / 8
        return cpu_seconds(lambda: read_rows(str(path))) / parsing

    gc.freeze()  # or the collector's time would depend on what earlier tests have left
    try:
        assert any(cost_in_parsings() < 12 for _ in range(8))
    finally:
        gc.unfreeze()
    found = read_rows(str(path))
    assert len(pickle.dumps(found)) < 2 * sum(map(len, lines))
    assert [row.prompt for row in found[::997]] == [row["prompt"] for row in rows[::997]]
