"""Images in data: their spellings, their places in the prompt, and the rows that are refused."""

import json
import threading
import time
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep.rl.data.demonstrations import read_demonstrations
from lockstep.rl.data.hub import Repository
from lockstep.rl.data.image_cells import ImageOptions
from lockstep.rl.data.rows import read_rows
from lockstep.rl.data.tables import as_sources
from lockstep.rl.errors import UserError
from lockstep.rl.images import fetching
from lockstep.rl.images.reading import read_image
from tests.rl.images.support import data_url, file_of, noise, part, text, url_part, user
from tests.runs import write_jsonl

A = noise(0)
B = noise(1, width=96)
EMPTY = {"type": "image"}
BETWEEN = [user(text("Is "), part(A), text(" like "), part(B), text("?"))]
FIRST = [user(part(A), text("What?"))]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    A.save(tmp_path / "pictures/a.png")
    B.save(tmp_path / "pictures/b.png")
    return tmp_path


@pytest.fixture
def read(folder):
    def save_and_read(*records, template=None, **options):
        write_jsonl(folder / "data.jsonl", records)
        return read_rows(str(folder / "data.jsonl"), prompt_template=template, images=ImageOptions(**options))

    return save_and_read


def from_python(table):
    return read_rows(*as_sources(table, "data"))


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": [user("Is <image> like <image>?")], "images": ["pictures/a.png", {"image": data_url(B)}]}, BETWEEN),
        ({"problem": "Is <image> like <image>?", "images": [{"path": "pictures/a.png"}, data_url(B)]}, BETWEEN),
        (
            {
                "prompt": [user(text("Is "), EMPTY | {"text": None}, text(" like "), EMPTY, text("?"))],
                "images": ["pictures/a.png", None, "pictures/b.png"],
            },
            BETWEEN,
        ),
        ({"prompt": [user("What?")], "image": "pictures/a.png"}, FIRST),
        ({"prompt": "What?", "Images": '["pictures/a.png"]'}, FIRST),
        ({"prompt": [user("What?") | {"images": ["pictures/a.png"]}]}, FIRST),
        ({"prompt": [user(url_part(data_url(A)), text("What?"))]}, FIRST),
        ({"prompt": json.dumps([user({"image": "pictures/a.png"}, text("What?"))])}, FIRST),
        ({"prompt": [user(EMPTY | {"path": "pictures/a.png"}, text("What?"))], "images": [data_url(A)]}, FIRST),
        ({"prompt": [user({"type": "input_image", "image_url": data_url(A)}, text("What?"))]}, FIRST),
        ({"prompt": "", "image": "pictures/a.png"}, [user(part(A))]),
        ({"prompt": "What?", "images": []}, "What?"),
    ],
)
def test_every_spelling_puts_the_images_in_their_places(read, record, prompt):
    assert [row.prompt for row in read({**record, "label": 1}, {**record, "label": 2})] == [prompt] * 2


def test_verls_parquet_and_the_image_feature_are_read_from_files_and_from_python(folder):
    black = noise().point(lambda value: 0)  # as BMP, its bytes are also text
    images = [{"bytes": file_of(A), "path": "gone.png"}, {"bytes": None, "path": str(folder / "pictures/b.png")}]
    records = [
        {"prompt": [user("Is <image> like <image>?")], "images": images},
        {"prompt": [user("<image>")], "images": [{"bytes": file_of(black, "BMP"), "path": None}]},
        {"prompt": [user("Text")], "images": []},
    ]
    pq.write_table(pa.Table.from_pylist(records), folder / "verl.parquet")
    dataset = datasets.Dataset.from_list(records).cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(folder / "feature.parquet")
    tables = [records, dataset, dataset.with_transform(lambda batch: batch), pandas.DataFrame(records)]
    files = [read_rows(str(folder / name)) for name in ("verl.parquet", "feature.parquet")]
    for rows in [*files, *map(from_python, tables)]:
        assert [row.prompt for row in rows] == [BETWEEN, [user(part(black))], [user("Text")]]
        assert rows[0].columns["images"] == [read_image(A), read_image(B)]


def test_pil_images_name_a_table_by_their_pixels():
    def table(image):
        return as_sources([{"prompt": [user(EMPTY | {"image": image}, text("What?"))]}], "data")[0]

    assert read_rows(table(A))[0].prompt == FIRST
    assert table(A).digest == table(A.convert("RGBA")).digest != table(B).digest
    with pytest.raises(UserError, match="data, index 0 has an image in 'prompt' that has 500 x 1 pixels"):
        table(noise(width=500, height=1))


def test_the_fingerprint_follows_the_pixels_and_that_of_text_stays(read, folder):
    record = {"prompt": "What?", "image": "pictures/a.png"}
    before = read(record).digest
    A.save(folder / "pictures/a.png", compress_level=0)
    assert read(record).digest == before
    B.save(folder / "pictures/a.png")
    assert read(record).digest != before
    assert read(record, template="{prompt}").images_digest is None


def test_neither_pixels_nor_bytes_stay_in_memory(folder):
    files = [file_of(noise(seed, 256, 256), "BMP") for seed in range(60)]
    pq.write_table(pa.table({"prompt": ["What?"] * 60, "image": files}), folder / "data.parquet")
    tracemalloc.start()
    rows = read_rows(str(folder / "data.parquet"))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < sum(map(len, files)) / 10
    assert rows[57].columns["image"].to_bytes() == files[57]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"prompt": "<image><image>?", "images": ["pictures/a.png"]}, "has 1 image, and 2 <image> tags"),
        ({"prompt": [user(EMPTY)], "images": ["pictures/a.png"] * 2}, "has 2 images, and 1 empty image part"),
        ({"prompt": [user(EMPTY, text("?"))]}, "has an empty image part, and no image for it"),
        ({"prompt": "Is <image> darker than <image>?", "images": []}, "has <image> in its prompt and no image"),
        ({"prompt": "Is <image 1> <image 2>?", "image": "pictures/a.png"}, "has <image 2> in its prompt, and only 1"),
        (
            {"prompt": [user(EMPTY | {"index": 1}, EMPTY | {"index": 0})], "images": ["pictures/a.png"] * 2},
            "with the index 1 where image 0 would go",
        ),
        ({"prompt": "<image>What?", "images": []}, "and no image in 'images'. Give it one, or remove the row"),
        ({"prompt": [user(url_part(data_url(A)))], "image": "pictures/b.png"}, "others in a column that have no place"),
        (
            {"prompt": "?", "image": "a.png"},
            "in 'image', the image 'a.png' cannot be read at .* '{prompt}{image:omit}'",
        ),
        ({"prompt": "?", "image": "data.jsonl"}, "is not an image"),
        ({"prompt": [user(url_part(data_url(A)[:-400]))]}, r"'data:image/png;base64,iVBORw0K\.\.\.' is damaged"),
        ({"prompt": "?", "image": "http://127.0.0.1:9/a.png"}, "is a URL. Pass --fetch-image-urls"),
        ({"prompt": [user({"type": "video", "video": "a.mp4"})]}, "Video and audio are not trained"),
        ({"prompt": "<video>\nWhat?", "image": "pictures/a.png"}, "video and audio are not trained"),
        ({"prompt": "?", "videos": ["a.mp4"]}, "Video and audio are not trained"),
        ({"prompt": "?", "image_path": "pictures/a.png"}, "pass --image-key image_path"),
        ({"prompt": "?", "images": ["pictures/a.png"], "image": "pictures/b.png"}, "'image', which would not reach"),
        ({"prompt": [{"role": "system", "content": [url_part(data_url(A))]}, user("?")]}, "in the system message"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(read, record, problem):
    good = {"prompt": "What?", "image": "pictures/a.png"}
    with pytest.raises(UserError, match=rf"data.jsonl, line 41\b.*{problem}"):
        read(*[good] * 40, record, good)


def test_a_column_of_text_named_image_can_be_left_out(read):
    record = {"prompt": "Run it.", "image": "python:3.12-slim"}
    for template in ("{prompt}", "{prompt}{image:omit}"):
        (row,) = read(record, template=template)
        assert (row.prompt, row.metadata) == ("Run it.", record)


def test_a_template_never_drops_images_in_passing(read):
    tagged = {"question": "<image>What?", "images": ["pictures/a.png"]}
    with pytest.raises(UserError, match=r"line 1 has <image> .* leaves 'images' out. Pass --image-key images"):
        read(tagged, template="{question}")
    assert read(tagged, template="{question}{images:omit}")[0].prompt == "<image>What?"
    with_choices = {"question": "What?", "choices": ["a", "b"], "image": "pictures/a.png"}
    with pytest.raises(UserError) as refusal:
        read(with_choices)
    assert read(with_choices, template=str(refusal.value).split("'")[-2])[0].prompt == FIRST


def test_a_template_keeps_the_images_and_can_place_them(read):
    record = {"question": "What", "image": "pictures/a.png"}
    assert read(record, template="{question}?")[0].prompt == FIRST
    assert read(record, template="{question}?{image}")[0].prompt == [user(text("What?"), part(A))]
    in_parts = {"prompt": [user(url_part(data_url(A)), text(" like "), EMPTY)], "images": ["pictures/b.png"]}
    assert read(in_parts, template="Is {prompt}?")[0].prompt == BETWEEN
    named = {"prompt": "What?", "scan": "pictures/a.png"}
    assert read(named, key="scan")[0].prompt == read(named, template="{prompt}", key="scan")[0].prompt == FIRST
    assert read(named, key="scan")[0].columns == named


def test_a_conversations_images_go_to_their_turns(folder):
    def said(*texts):
        return [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(texts)]

    def read(record):
        write_jsonl(folder / "sft.jsonl", [record | {"images": ["pictures/a.png", "pictures/b.png"]}])
        return read_demonstrations([str(folder / "sft.jsonl")])[0][0].messages

    answer = {"role": "assistant", "content": "A"}
    whole = [*FIRST, answer, user(part(B)), answer]
    assert read({"conversations": said("<image>What?", "A", "<image>", "A")}) == whole
    assert read({"conversations": said("<image>What?", "A", "<image>")}) == whole[:2]
    second = user(EMPTY | {"index": 1})
    assert read({"prompt": [user(EMPTY, text("What?"))], "completion": [answer, second, answer]}) == whole
    with pytest.raises(UserError, match="line 1 has an image in the assistant message"):
        read({"prompt": "?", "completion": [{"role": "assistant", "content": [url_part(data_url(A))]}]})


def test_a_data_set_on_the_hub_can_name_only_its_own_files(folder, monkeypatch):
    names = ["data/train.jsonl", "pictures/a.png"]
    monkeypatch.setattr(Repository, "open", lambda location: Repository(location.repo, "c0", names))
    monkeypatch.setattr(Repository, "fetch", lambda self, name: folder / name)
    write_jsonl(folder / "data/train.jsonl", [{"prompt": "What?", "image": "../pictures/a.png"}])
    assert read_rows("lab/pictures")[0].prompt == FIRST
    for name in ("../pictures/b.png", str(folder / "pictures/a.png"), (folder / "pictures/a.png").as_uri()):
        write_jsonl(folder / "data/train.jsonl", [{"prompt": "What?", "image": name}])
        with pytest.raises(UserError, match=r"line 1: .* is not among the files of lab/pictures"):
            read_rows("lab/pictures")


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response({"/gone": 404, "/moved": 302}.get(self.path, 200))
        self.send_header("Location", "/a.png")
        self.end_headers()
        with suppress(OSError):
            for _ in range(50 if self.path == "/slow" else 0):
                self.wfile.write(b".")
                time.sleep(0.05)
            self.wfile.write(file_of(B if self.path == "/large" else A))

    def log_message(self, *arguments):
        pass


def test_a_url_is_fetched_only_when_asked_with_a_deadline_and_a_limit(read, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetching, "MAX_BYTES", len(file_of(A)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def fetched(path, fetches_urls=True):
            record = {"prompt": [user(url_part(f"http://127.0.0.1:{server.server_port}{path}"), text("What?"))]}
            return read(record, fetches_urls=fetches_urls)[0].prompt

        with pytest.raises(UserError, match="--fetch-image-urls"):
            fetched("/a.png", fetches_urls=False)
        assert server.asked == []
        assert fetched("/moved") == FIRST
        for path, problem in (("/gone", "status 404"), ("/large", "over the limit")):
            with pytest.raises(UserError, match=f"line 1: .*{problem}"):
                fetched(path)
        monkeypatch.setattr(fetching, "DEADLINE", 0.3)
        with pytest.raises(UserError, match=r"did not arrive in 0\.3 s"):
            fetched("/slow")
        server.shutdown()
