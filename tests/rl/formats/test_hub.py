"""Hub models, served by a stand-in on loopback that has files and no listing."""

import hashlib
import json
import re
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file

from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.formats import safetensors_files as shards
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.run import export_run
from lockstep.rl.formats.hub import open_model
from lockstep.rl.formats.run_checkpoint import Position
from lockstep.rl.protocols import TrainerState
from lockstep.rl.run.folder import RunFolder
from lockstep.rl.task.model import open_policy_model
from tests.models import edited_copy, model_spec, random_adapter

FIRST = "a1" * 20
SECOND = "b2" * 20


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        route = re.fullmatch(r"/lab/model/resolve/([^/]+)/(.+)", self.path)
        commit = route and self.server.branches.get(route[1], route[1])
        if commit not in self.server.commits:
            return self.answer(404)
        path = self.server.commits[commit] / route[2]
        if path.name in self.server.forbidden:
            return self.answer(403)
        if not path.exists():
            return self.answer(404)
        body = path.read_bytes()
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, body[int(span[1]) : int(span[2]) + 1], headers)
        return self.answer(200, body, headers)

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    with Server(("127.0.0.1", 0), Mirror) as server:
        server.commits = {FIRST: models("llama"), SECOND: models("llama", "gptq")}
        server.branches = {"main": FIRST}
        server.forbidden = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        yield server
        server.shutdown()


def test_a_teacher_is_pinned_to_its_commit_and_an_unsuitable_one_is_not_downloaded(hub, models, tmp_path):
    hub.commits[SECOND] = edited_copy(models("llama"), tmp_path / "short", max_position_embeddings=100)
    config = Config(model=str(models("text")), teacher="lab/model")
    with pytest.raises(UserError, match="has 100 positions"):
        open_policy_model(replace(config, teacher_revision=SECOND), is_trained=True)
    assert open_policy_model(config, is_trained=True, with_weights=False).teacher.revision == FIRST
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert (
        open_policy_model(config, is_trained=True).teacher.digests()["teacher"] == Checkpoint(models("llama")).digest()
    )


def test_a_mirror_without_a_listing_supplies_a_sharded_model_and_its_unlisted_head(hub, models, tmp_path, monkeypatch):
    whole = Checkpoint(models("vision"))
    tensors = load_file(whole.folder / "model.safetensors")
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    folder = shutil.copytree(whole.folder, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 19)
    shards.write_shards(folder, ({name: tensor} for name, tensor in tensors.items()))
    save_file(head, folder / "model-mtp.safetensors")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    hub.commits[FIRST] = folder

    listed = open_model("lab/model", with_weights=False)
    assert listed.stored.keys() == whole.stored.keys() and listed.revision == FIRST
    assert not listed.has_weights and not list(listed.folder.glob("*.safetensors"))
    model = open_model("lab/model")
    assert model.digest() == whole.digest()
    assert {path.name for path in model.folder.iterdir()} == {path.name for path in folder.iterdir()}


def test_a_revision_stays_the_same_model_when_the_branch_moves(hub, models):
    first = open_model("lab/model")
    hub.branches["main"] = SECOND
    latest = open_model("lab/model")
    assert (first.revision, latest.revision) == (FIRST, SECOND)
    assert open_model("lab/model", revision=FIRST).digest() == Checkpoint(models("llama")).digest() != latest.digest()
    with pytest.raises(UserError, match="did not supply its revision v9"):
        open_model("lab/model", revision="v9")


def test_an_export_takes_the_runs_revision_and_records_it(hub, tmp_path):
    model = open_model("lab/model")
    spec = model_spec(model.folder)
    (tmp_path / "run").mkdir()
    config = Config(model="lab/model", revision=model.revision, out=str(tmp_path / "run"))
    run = RunFolder(config, model, spec.adapter, {})
    run.rewind()
    run.save(Position(step=1), TrainerState(FlatTensors.of(random_adapter(spec), torch.float32)))
    hub.branches["main"] = SECOND

    export_run(run.path, tmp_path / "out", "peft")
    peft = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (peft["base_model_name_or_path"], peft["revision"]) == ("lab/model", FIRST)


def test_a_cached_model_opens_offline(hub, monkeypatch):
    online = open_model("lab/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    for revision in (None, FIRST):
        offline = open_model("lab/model", revision=revision)
        assert (offline.revision, offline.digest()) == (FIRST, online.digest())


def test_a_file_that_the_hub_fails_to_send_is_not_taken_for_absent(hub):
    hub.forbidden.add("chat_template.jinja")
    with pytest.raises(UserError, match="403"):
        open_model("lab/model")


def test_an_unsupported_model_is_refused_before_its_weights(hub, models, tmp_path):
    hub.commits[FIRST] = edited_copy(models("llama"), tmp_path / "m", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(UserError, match="'mxfp4' is not supported"):
        open_model("lab/model")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
