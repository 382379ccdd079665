"""Runs with images, on the fake engines and the real vision tower."""

import asyncio
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx
import PIL.Image
import pytest

import lockstep
from lockstep.launch.commands import evaluate, serve, train
from lockstep.launch.commands.check import run_check
from lockstep.launch.settings.flags import ServeOptions
from lockstep.rl.config import Config, LoraConfig, WandbConfig
from lockstep.rl.errors import UserError, WorkerFailed
from lockstep.rl.formats.base_check import check_base
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.run import export_run
from lockstep.rl.formats.run_checkpoint import checkpoint_paths
from lockstep.rl.images.reading import read_image
from lockstep.rl.rewards import service
from lockstep.rl.run.report import images as report_images
from lockstep.rl.run.report import write_report
from lockstep.rl.sampling.episodes import blank_sample
from lockstep.rl.task.environment import Environment, take_step, tool
from lockstep.rl.task.task import open_task
from lockstep.rl.task.teacher import NO_ADAPTER, open_teacher
from tests.fakes import LocalEncoder, fake_workers
from tests.models import CONFIGS, edited_copy, make_model
from tests.rl.images import players
from tests.rl.images.support import MARKUP, data_url, noise, part, text, url_part, user
from tests.rl.loop.common import FREQUENT_STOP_TOKENS, PARTIAL, check_partial_run, make_run
from tests.rl.report.browser import chromium
from tests.rl.report.folders import page_data
from tests.runs import outcome, read_jsonl, wandb_rows, wandb_tables, write_jsonl

PAD = 261
PICTURES = [noise(seed, 64 + 32 * (seed % 2)) for seed in range(4)]


def drop_tower(tensors):
    for name in [name for name in tensors if "visual." in name]:
        del tensors[name]


def player(name):
    return f"{players.__file__}:{name}"


@pytest.fixture(scope="module")
def config(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rows = [{"prompt": "<image>What?", "images": [data_url(picture)], "answer": "A"} for picture in PICTURES]
    write_jsonl(folder / "train.jsonl", rows)
    write_jsonl(folder / "test.jsonl", rows[:2])
    return Config(
        model=str(models("vision")),
        reward=player("ours"),
        data=str(folder / "train.jsonl"),
        eval_data=(str(folder / "test.jsonl"),),
        steps=2,
        prompts_per_step=2,
        samples_per_prompt=2,
        max_prompt_tokens=60,
        max_new_tokens=4,
        lr=1e-2,
        reward_workers=1,
        lora=LoraConfig(rank=2, alpha=2.0),
        wandb=WandbConfig(mode="disabled"),
    )


@pytest.fixture(scope="module")
def run(config):
    return make_run(config, fake_workers)


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    rewards = tuple(map(player, ("ours", "for_trl", "for_verl", "for_miles")))
    return run(tmp_path_factory.mktemp("run"), reward=rewards, wandb=WandbConfig(mode="offline"))


def samples_of(out):
    return [sample for path in sorted(out.glob("samples/*")) for sample in read_jsonl(path)]


def picture_of(sample):
    return PICTURES[int(sample["source"].rpartition(" ")[2]) - 1]


def test_each_form_of_reward_sees_its_samples_image(finished):
    samples = samples_of(finished)
    assert len(samples) == 8
    for sample in samples:
        parts = sample["reward_parts"]
        assert parts["ours/corners"] == parts["for_trl"] == parts["for_miles"] == players.corner(picture_of(sample))


def test_a_sample_file_names_thumbnails_and_has_the_models_own_tokens(finished):
    for sample in samples_of(finished):
        image, question = sample["prompt"][0]["content"]
        assert question == text("What?") and len(json.dumps(sample)) < 1500
        assert read_image(finished / image["image"]) == read_image(picture_of(sample))
        assert sample["prompt_tokens"].count(PAD) == picture_of(sample).width // 16


def test_the_report_shows_the_images_within_its_budget(finished, tmp_path, monkeypatch):
    out = shutil.copytree(finished, tmp_path / "run")
    sizes = "[...document.images].map((image) => [image.naturalWidth, image.naturalHeight])"
    with chromium(tmp_path) as tab:
        tab.open(write_report(out))
        assert tab.errors() == [] and tab.texts(".given pre")[0] == "[image 1]What?"
        shown = read_jsonl(out / "samples/step-000002.jsonl")[::2]
        assert tab.run(sizes) == [list(picture_of(sample).size) for sample in shown]

        monkeypatch.setattr(report_images, "BUDGET", 1000)
        tab.open(write_report(out))
        assert tab.run(sizes) == [] and "in the run's folder" in tab.texts(".images")[0]


def test_the_report_embeds_no_file_but_a_thumbnail(finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("eval", "step-000001.jsonl"))
    (sample, *_) = samples_of(out)
    sample["prompt"][0]["content"][0]["image"] = "thumbnails/../config.toml"
    write_jsonl(out / "samples/step-000002.jsonl", [sample])
    write_report(out)
    assert page_data(out)["images"] == {}


def test_wandbs_tables_have_the_images(finished):
    (record,) = finished.glob("wandb/offline-*/*.wandb")
    tables = wandb_tables(wandb_rows(record), lambda path: (record.parent / "files" / path).read_text())
    assert all(len(row["images"]) == 1 for table in tables.values() for row in table) and len(tables) == 4
    assert (
        len(
            {
                path.read_bytes()
                for path in finished.glob("wandb/artifacts/staging/*")
                if b"WEBP" in path.read_bytes()[:12]
            }
        )
        == 4
    )


def test_a_reward_service_gets_data_urls(config):
    with open_task(config, with_weights=False) as task:
        sample = blank_sample(task.eval_prompts["test"][0], 0, 0)
    body = json.loads(service._body(sample))
    assert body["images"] == body["metadata"]["images"] == [data_url(PICTURES[0])]


def test_partial_rollouts_with_images_resume_to_the_byte(run, tmp_path):
    settings = PARTIAL | dict(eval_data=(), save_every=1)
    unbroken = run(tmp_path / "unbroken", steps=4, **settings)
    check_partial_run(unbroken)
    resumed = run(run(tmp_path / "resumed", steps=2, **settings), steps=4, **settings)
    assert outcome(resumed) == outcome(unbroken)


def test_a_run_notices_other_pixels_under_the_same_name(run, tmp_path):
    write_jsonl(tmp_path / "data.jsonl", [{"prompt": "What?", "image": "a.png"}])
    settings = dict(data=str(tmp_path / "data.jsonl"), eval_data=(), steps=1)
    PICTURES[0].save(tmp_path / "a.png")
    run(tmp_path / "run", **settings)
    PICTURES[2].save(tmp_path / "a.png")
    with pytest.raises(UserError, match="since then the training data changed"):
        run(tmp_path / "run", **settings)


def test_an_environments_images_are_shown_and_not_trained(run, tmp_path):
    settings = dict(environment=player("Camera"), max_new_tokens=300, steps=1, eval_data=())
    out = run(tmp_path, stop_tokens=FREQUENT_STOP_TOKENS, **settings)
    for sample in samples_of(out):
        shown = [picture_of(sample), noise(7), noise(8, 96), noise(9)]
        assert sample["reward_parts"]["corners"] == sum(map(players.corner, shown))
        masked = zip(sample["response_tokens"], sample["loss_mask"], strict=True)
        assert sum(token == PAD and not is_trained for token, is_trained in masked) == 4 + 6 + 4
    assert read_jsonl(out / "metrics.jsonl")[-1]["train/train_rollout_logprob_max_diff"] == 0


def answer_of(result):
    class Tools(Environment):
        @tool
        def look(self):
            """Look."""
            return result

    called = mock.Mock(rendered_prompt="", response='<tool_call>{"name": "look", "arguments": {}}</tool_call>')
    _, (message,) = asyncio.run(take_step(Tools(), called))
    return message["content"]


def test_a_tool_can_answer_with_images_but_not_hide_one_in_a_dict():
    image = noise(7)
    assert answer_of([{"scale": 2}, image]) == [text('{"scale": 2}'), part(image)]
    assert answer_of([{"type": "image", "image": image}, text("Hi")]) == [part(image), text("Hi")]
    assert answer_of(url_part(data_url(image))) == [part(image)]
    assert answer_of([{"type": "image", "url": "a.png"}]) == '[{"type": "image", "url": "a.png"}]'
    for nested in ({"screenshot": image}, {"image": image, "title": "Home"}, [image, [image]]):
        with pytest.raises(TypeError, match="an image within a dict or an inner list"):
            answer_of(nested)


def test_the_context_has_room_for_the_datas_images(config):
    with open_task(replace(config, max_prompt_tokens=26), with_weights=False) as task:
        assert [len(prompt.tokens) for prompt in task.eval_prompts["test"]] == [30, 32]
        assert (task.context, task.prompts.num_usable) == (32 + config.max_new_tokens, 4)


@contextmanager
def served(model):
    with (
        mock.patch.object(serve, "running_workers", fake_workers),
        serve.running_server(Config(model=str(model), max_new_tokens=2), ServeOptions(port=0), None) as server,
        httpx.Client(base_url=server.base_url, trust_env=False, timeout=20) as http,
    ):
        yield server, lambda content, **body: http.post("/chat/completions", json={"messages": [user(content)], **body})


def test_another_tower_is_another_base_and_a_copy_without_one_is_not(config, run, finished, tmp_path):
    def negate_tower(tensors):
        tensors |= {name: -tensor for name, tensor in tensors.items() if "visual.merger" in name}

    other = edited_copy(Path(config.model), tmp_path / "other", negate_tower)
    blind = edited_copy(Path(config.model), tmp_path / "blind", drop_tower)
    in_a_run = shutil.copytree(finished, tmp_path / "unmarked") / "adapter"
    (in_a_run / "lockstep.json").unlink()
    alone = shutil.copytree(in_a_run, tmp_path / "alone")  # as another tool's, which only names its base
    for adapter in (finished / "adapter", checkpoint_paths(finished)[0], in_a_run, alone):
        check_base(adapter, Checkpoint(blind), other_base=False)
        with pytest.raises(UserError, match="is not the model that the adapter"):
            check_base(adapter, Checkpoint(other), other_base=False)
    with pytest.raises(UserError, match="is not the model"):
        export_run(finished, tmp_path / "merged", "merged", model=str(other))
    with pytest.raises(UserError, match="trained on another model"):
        run(shutil.copytree(finished, tmp_path / "run"), model=str(other), steps=3)
    student = Checkpoint(Path(config.model))
    for base, is_shared in [(other, False), (blind, True)]:
        teaching = replace(config, teacher=str(base), teacher_adapter=str(finished / "adapter"), other_base=True)
        assert open_teacher(teaching, student, NO_ADAPTER, with_weights=True).shares_base == is_shared


def test_a_server_without_the_towers_tensors_refuses_an_image_before_a_stream_opens(models, tmp_path):
    with served(edited_copy(models("vision"), tmp_path / "model", drop_tower)) as (_, post):
        reply = post(url_part(data_url(noise())), stream=True)
    assert reply.status_code == 400 and "cannot be shown" in reply.text and str(tmp_path) not in reply.text


def test_a_server_refuses_an_images_own_size(models):
    url = data_url(noise())
    beside = url_part(url) | {"max_pixels": 4096}
    within = {"type": "image_url", "image_url": {"url": url, "resized_width": 32}}
    with served(models("vision")) as (_, post):
        errors = [post(image).json()["error"] for image in (beside, within)]
    assert [error["param"].rpartition(".")[2] for error in errors] == ["max_pixels", "resized_width"]
    assert {error["code"] for error in errors} == {"unsupported_parameter"}


def test_a_towers_failure_fails_only_its_request(models):
    image = url_part(data_url(noise()))
    with served(models("vision")) as (server, post):
        with mock.patch.object(LocalEncoder, "encode", side_effect=WorkerFailed("out of memory")):
            failed = post(image)
        assert failed.status_code == 500 and "vision tower" in failed.text
        assert post(image).status_code == 200 and not server.failure.done()


def test_an_agents_images_are_trained_on_and_its_run_repeats(run, tmp_path):
    settings = dict(agent=player("agent"), reward=(), max_new_tokens=100, steps=1, prompts_per_step=1, eval_data=())
    out = run(tmp_path / "first", **settings)
    for sample in samples_of(out):
        (branch,) = sample["branches"]
        assert (sample["calls"], branch["num_shared_turns"]) == (3, 1)
        assert branch["prompt_tokens"].count(PAD) >= picture_of(sample).width // 16 + 4  # the model may draw one too
        names = [sample["turns"][1]["content"][0]["image"], branch["turns"][0]["content"][0]["image"]]
        assert {read_image(out / name) for name in names} == {read_image(noise(7)), read_image(noise(8))}
    assert outcome(run(tmp_path / "second", **settings)) == outcome(out)


@pytest.mark.parametrize(
    ("side", "count", "excess"), [(2000, 4, r"48,000,\d+ bytes of images"), (32, 257, "257 images")]
)
def test_a_row_that_an_agent_could_not_send_is_refused_at_the_start(config, tmp_path, side, count, excess):
    PIL.Image.new("RGB", (side, side)).save(tmp_path / "scan.bmp")
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": "What?", "images": ["scan.bmp"] * n} for n in (1, count)])
    settings = replace(config, agent=player("agent"), reward=(), eval_data=(str(tmp_path / "test.jsonl"),))
    with pytest.raises(UserError, match=f"2 has {excess}, over the limit"), open_task(settings, with_weights=False):
        pass


def test_a_teacher_needs_positions_for_the_images_too(config, tmp_path):
    text_tokens = config.max_prompt_tokens + config.max_new_tokens
    short = CONFIGS["vision"]["text_config"] | {"max_position_embeddings": text_tokens}
    teacher = make_model(tmp_path / "teacher", CONFIGS["vision"] | {"text_config": short}, seed=1)
    with (
        pytest.raises(UserError, match=f"may have {text_tokens + 6} tokens, 6 of them for images"),
        open_task(replace(config, teacher=str(teacher)), with_weights=False),
    ):
        pass


def test_sft_and_evaluation_take_pil_images_from_python(config, tmp_path):
    rows = [{"prompt": "What?", "image": picture, "completion": "A"} for picture in PICTURES]
    settings = dict(model=config.model, wandb={"mode": "disabled"})
    with mock.patch.object(train, "running_workers", fake_workers):
        lockstep.sft(data=rows, eval_data=rows[:2], batch_size=2, lr=0.1, out=tmp_path / "sft", **settings)
    first, last = (row["eval/eval_data/loss"] for row in read_jsonl(tmp_path / "sft/metrics.jsonl")[::2])
    assert last < first
    with mock.patch.object(evaluate, "running_workers", fake_workers):
        lockstep.evaluate(eval_data=rows, reward=player("ours"), max_new_tokens=2, out=tmp_path / "eval", **settings)
    assert len(page_data(tmp_path / "eval")["images"]) == 4


def test_a_teacher_is_shown_the_images(run, finished, tmp_path):
    out = run(tmp_path, teacher_adapter=str(finished / "adapter"), reward=(), steps=1)
    assert read_jsonl(out / "metrics.jsonl")[-1]["eval/test/teacher_kl"] > 0


def test_check_counts_the_images_and_plans_for_the_tower(config, models, tmp_path):
    config = replace(config, out=str(tmp_path))
    findings = run_check(config)
    assert "images: 4 in 4 rows, 4 distinct" in str(findings) and "vision tower" in str(findings.memory_gib)
    assert MARKUP in findings.rendered_prompt and not findings.problems
    assert json.loads(json.dumps(findings.as_json()))["data"]["images"]["max_tokens"] == 6
    with pytest.raises(UserError, match=r"train\.jsonl, line 1: Images need Qwen3\.5"):
        run_check(replace(config, model=str(models("text"))))
    write_jsonl(tmp_path / "text.jsonl", [{"prompt": "Look."}])
    blind = replace(config, model=str(models("text")), data=str(tmp_path / "text.jsonl"), eval_data=())
    (problem,) = run_check(replace(blind, environment=player("Camera"))).problems
    assert problem.startswith("The environment answers with an image. Images need Qwen3.5")
    with pytest.raises(UserError, match="has no 'imgs', which --image-key names"):
        run_check(replace(config, image_key="imgs"))
