"""Hub data sets, served by a stand-in on loopback that speaks the two routes of the hub that are used."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from lockstep.rl.data.rows import read_rows
from lockstep.rl.data.spec import data_name, resolve_data
from lockstep.rl.errors import UserError

COMMIT = "c0" * 20
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files: socratic/*.jsonl
---
"""
SHARDS = ["main/train-00000-of-00002.jsonl", "main/train-00001-of-00002.jsonl"]
TEST = "main/test-00000-of-00001.jsonl"
REPOS = {
    "lab/sums": ["README.md", *SHARDS, TEST, "socratic/all.jsonl"],
    "lab/plain": [".gitattributes", "dataset_infos.json", "data/train.jsonl", "data/test.jsonl"],
    "lab/one": ["test.jsonl"],
    "lab/years": ["aime2024.jsonl", "aime2025.jsonl"],
    "lab/script": ["script.py"],
}


def content(name):
    return (CARD if name == "README.md" else json.dumps({"prompt": name})).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api)?/datasets/(\w+/\w+)/(?:revision|resolve)/([^/?]+)/?([^?]*).*"
        repo, revision, name = re.fullmatch(route, unquote(self.path)).groups()
        if repo == "lab/gated":
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif repo not in REPOS:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("main", "v1", COMMIT):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif name:
            self.server.fetched.add(name)
            self.answer(200, content(name), {"ETag": hashlib.sha1(content(name)).hexdigest(), "X-Repo-Commit": COMMIT})
        else:
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in REPOS[repo]]}
            self.answer(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / ".assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def files_read(spec, split="train"):
    return [row.prompt for row in read_rows(spec, split=split)]


def download(tmp_path, repo):
    for name in REPOS[repo]:
        (tmp_path / repo / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / repo / name).write_bytes(content(name))


CHOICES = [
    ("lab/sums:main", "train", SHARDS),
    ("lab/sums:main", "test", [TEST]),
    ("lab/sums:main:test", "train", [TEST]),
    ("lab/sums:socratic", "train", ["socratic/all.jsonl"]),
    (f"lab/sums:{TEST}", "train", [TEST]),
    ("lab/sums:main/train-*", "test", SHARDS),
    ("lab/plain", "train", ["data/train.jsonl"]),
    ("lab/plain:test", "train", ["data/test.jsonl"]),
]


@pytest.mark.parametrize(
    ("spec", "split", "files"),
    [
        *CHOICES,
        ("lab/plain@v1:test", "train", ["data/test.jsonl"]),
        (f"hf://datasets/lab/sums/{TEST}", "train", [TEST]),
        ("hf://datasets/lab/sums@v1/main", "train", SHARDS),
        (f"https://huggingface.co/datasets/lab/sums/blob/main/{TEST}", "train", [TEST]),
    ],
)
def test_a_spec_fetches_its_files_and_no_others(hub, spec, split, files):
    assert files_read(spec, split) == files and hub.fetched - {"README.md"} == set(files)
    assert resolve_data(spec) == spec


@pytest.mark.parametrize(("spec", "split", "files"), CHOICES)
def test_a_downloaded_folder_is_read_like_the_hub(hub, tmp_path, spec, split, files):
    download(tmp_path, spec.partition(":")[0])
    assert resolve_data(spec) == f"{tmp_path}/{spec}"
    assert files_read(resolve_data(spec), split) == files and not hub.fetched


def test_an_only_split_stands_in_for_the_default_with_a_warning(caplog):
    assert files_read("lab/one") == ["test.jsonl"] and "no train split" in caplog.text


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lab/sums", "several configs. Name one of:\n  lab/sums:main:train\n  lab/sums:main:test\n  lab/sums:socratic"),
        ("lab/sums:main:dev", "nothing named 'main:dev'. Name one of:\n  lab/sums:main:train"),
        ("lab/one:train", "nothing named 'train'"),
        ("lab/years", "not shards of one. Name one of:\n  lab/years:aime2024.jsonl\n  lab/years:aime2025.jsonl"),
        ("lab/plain:dev.jsonl", "no file dev.jsonl. Name one of:\n  lab/plain:data/test.jsonl"),
        ("lab/script", "no JSONL, JSON, Parquet or CSV file"),
        ("lab/gated", "gated.*hf auth login"),
        ("lab/missing", "neither a path here nor a data set on the hub"),
        ("lab/plain@v2", "no revision v2"),
        ("lab/missing.jsonl", "missing.jsonl cannot be read: No such file"),
        ("s3://bucket/rows.jsonl", "Download it"),
    ],
)
def test_an_unclear_spec_is_refused_with_the_candidates(spec, message):
    with pytest.raises(UserError, match=message):
        read_rows(spec)


def test_the_values_of_a_hub_data_set_keep_their_types(monkeypatch):
    card = "---\nconfigs:\n- {config_name: only, data_dir: tables, data_files: [{split: train, path: a.csv}]}\n---\n"
    files = {"README.md": card, "tables/a.csv": "prompt,label\nQ,025\nR,1.50\n", "tables/b.csv": "prompt\nS\n"}
    monkeypatch.setitem(REPOS, "lab/table", list(files))
    monkeypatch.setitem(globals(), "content", lambda name: files[name].encode())
    assert [row.label for row in read_rows("lab/table")] == ["025", "1.50"]


@pytest.mark.parametrize("configs", ["[main, socratic]", "[{config_name: main}]", "{", "5"])
def test_without_a_usable_card_the_folders_are_the_configs(tmp_path, caplog, configs):
    download(tmp_path, "lab/sums")
    (tmp_path / "lab/sums/README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    assert files_read("lab/sums:main:test") == [TEST]
    assert "names decide the splits" in caplog.text


def test_a_missing_shard_is_noticed(tmp_path):
    download(tmp_path, "lab/sums")
    (tmp_path / "lab/sums" / SHARDS[1]).unlink()
    with pytest.raises(UserError, match="only 1 of the shards"):
        read_rows("lab/sums:main")


def test_what_was_downloaded_is_read_when_the_hub_is_down(hub, monkeypatch):
    first = read_rows("lab/sums:main")
    assert first[1].source == f"lab/sums:{SHARDS[1]}, line 1"
    hub.shutdown()
    hub.server_close()
    assert read_rows("lab/sums:main").digest == first.digest
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_rows("lab/sums:main").digest == first.digest
    for spec in ("lab/sums:main:test", "lab/plain"):
        with pytest.raises(UserError, match="the hub did not supply it"):
            read_rows(spec)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("data/aime.v2.jsonl.gz", "aime.v2"),
        ("lab/sums", "sums"),
        ("lab/sums@v1:main:test", "sums-main-test"),
        (f"hf://datasets/lab/sums/{TEST}", "sums-main-test"),
    ],
)
def test_the_name_of_a_metric(spec, name):
    assert data_name(spec) == data_name(resolve_data(spec)) == name


def test_a_path_is_made_absolute_and_keeps_a_links_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.jsonl").symlink_to("blob")
    for spec, base in [
        ("link.jsonl", tmp_path),
        ("../link.jsonl", tmp_path / "recipes"),
        ("~/link.jsonl", tmp_path / "x"),
    ]:
        assert resolve_data(spec, base) == str(tmp_path / "link.jsonl")


def test_naming_data_imports_nothing_heavy(pytestconfig):
    code = "import sys, lockstep.rl.data.spec as data; data.data_name(data.resolve_data('a/b')); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True, timeout=60)
    assert not {"torch", "transformers", "pyarrow", "numpy", "huggingface_hub"} & set(modules.split())
