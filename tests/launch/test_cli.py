import io
import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from rich.console import Console

from lockstep.launch.cli import main
from lockstep.launch.settings.reference import pages
from lockstep.launch.settings.resolve import DEMO, parse_settings, settings_from
from lockstep.rl.config import Config, flag, flatten, to_toml
from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.run.progress import ProgressLine
from tests.models import CONFIGS

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("d.jsonl").write_text('{"prompt": "Q", "label": "1"}\n')


def test_flags_override_the_recipe_which_overrides_the_defaults():
    Path("r.toml").write_text('model = "a/b"\ndata = "d.jsonl"\nlr = 1\nsteps = 7\n[lora]\nrank = 2\nalpha = 3')
    config = parse_settings(["r.toml", "--steps", "9", "--lora.rank", "4", "--lora.targets", "q_proj,k_proj", "v_proj"])
    assert (config.steps, config.lr, config.lora.rank, config.lora.alpha, config.seed) == (9, 1.0, 4, 3.0, 0)
    assert (config.model, config.data) == ("a/b", (str(Path.cwd() / "d.jsonl"),))
    assert config.lora.targets == ("q_proj", "k_proj", "v_proj")


def test_the_demo_takes_flags_and_each_variant_has_its_own_folder():
    plain, longer, frozen = (parse_settings(flags) for flags in ([], ["--steps", "99"], ["--lr", "0"]))
    assert (frozen.lr, frozen.steps, frozen.model) == (0, DEMO.steps, None)
    assert plain.out == longer.out == str(Path.cwd() / "runs/demo") != frozen.out


def test_raising_a_limit_or_moving_a_run_still_resumes_it():
    flags = ["--model", "a/b", "--data"]
    first = parse_settings([*flags, "d.jsonl"])
    assert (
        parse_settings([*flags, "./d.jsonl", "--timeout", "9999", "--trainer.tokens-per-batch", "9"]).out == first.out
    )
    Path("moved").mkdir()
    Path("moved/run.json").touch()
    Path("moved/config.toml").write_text(to_toml(first))
    assert parse_settings(["moved/config.toml"]) == replace(first, out=str(Path.cwd() / "moved"))


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_the_recipes_are_valid(recipe):
    assert parse_settings([str(recipe), "--data", "d.jsonl"]).model


def test_the_tables_in_the_docs_are_those_of_the_code():
    for path, text in pages().items():
        assert path.read_text() == text, "run: python -m lockstep.launch.settings.reference"
    page = (ROOT / "docs/settings.md").read_text()
    keys = flatten(asdict(Config()))
    assert [key for key in keys if f"`{flag(key)}`" not in page] == [] and "None |" not in page


RECIPE = 'model = "a/b"\ndata = "d.jsonl"\nsystem_prompt = """Caf\u00e9\nau lait"""\n\n[lora]\nrank = 2\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipe_means_the_same_however_it_was_saved(encoding, newline):
    Path("r.toml").write_text(RECIPE, encoding, newline=newline)
    table = {"model": "a/b", "data": Path("d.jsonl"), "system_prompt": "Caf\u00e9\nau lait", "lora": {"rank": 2}}
    assert parse_settings(["r.toml"]) == settings_from("train", None, table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RECIPE.encode("cp1252"), "line 3 is not UTF-8"),
        (RECIPE.replace('"a/b"', "\u201ca/b\u201d").encode(), "line 1"),
        (RECIPE.encode() + b"steps = 3", r"Did you mean steps, above the first \[table\]"),
        (b"Steps = 3", "Did you mean steps"),
        (b"rank = 3", "Did you mean lora.rank"),
    ],
)
def test_a_recipe_that_cannot_be_meant_names_the_line_or_the_setting(content, message):
    Path("r.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        parse_settings(["r.toml"])


def test_a_misspelt_flag_suggests_the_right_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--max-new-token", "3"])
    assert "--max-new-tokens" in capsys.readouterr().err


def test_evaluating_a_run_takes_its_adapter_and_leaves_its_folder_alone():
    Path("run").mkdir()
    Path("run/run.json").touch()
    Path("run/config.toml").write_text(to_toml(Config(model="a/b", data="d.jsonl", eval_data=("d.jsonl",), out="run")))
    adapted, base, hot = (
        parse_settings(["run/config.toml", *flags], "eval")
        for flags in ([], ["--adapter", "None"], ["--eval-temperature", "2"])
    )
    assert (adapted.adapter, base.adapter) == (str(Path.cwd() / "run/adapter"), None)
    assert len({adapted.out, base.out, hot.out, str(Path.cwd() / "run")}) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "no command 'fly'"),
        ("train --model MODEL", "--model needs --data"),
        ("train --data d.jsonl", "--data needs --model"),
        ("train --temperature 0", "--temperature must be at least"),
        ("train --samples-per-prompt 1", "--samples-per-prompt must be at least 2"),
        ("train --rollout-batch-size=4", "Here: --prompts-per-step"),
        ("train --rollout-top-p 0.7", "training samples the whole vocabulary"),
        ("train --updates-per-step 99", "at most the number of groups"),
        ("train --min-lr 1e-6", "need --lr-decay"),
        ("train --model MODEL --data d.jsonl --environment nothing.py:E", "--environment"),
        ("train --model MODEL --data d.jsonl --tools nothing.json", "nothing.json cannot be read"),
        ("train --model MODEL --data d.jsonl --trainer.tp 4", "2 Gated DeltaNet key heads. These do: 1, 2."),
        ("train --model MODEL --data d.jsonl --rollout.tp 3", "--rollout.tp 3 does not divide"),
        ("train --model MODEL --data d.jsonl --trainer.pp 3", "the model's 4 layers"),
        ("train --model MODEL --data d.jsonl --trainer.pp 2 --lora.targets q_proj", "no adapted module"),
        ("train --model MODEL --data d.jsonl --trainer.ep 2", "must divide --trainer.dp x --trainer.tp"),
        ("train --model MODEL --data d.jsonl --trainer.ep 2 --trainer.dp 2", "the model has none"),
        ("train --model MODEL --data d.jsonl --rollout.tp 2 --split 1", "Pass --split 2"),
        ("check", "lockstep check needs --model"),
        ("check --model MODEL --data d.jsonl --gpu-memory 0", "--gpu-memory"),
        ("eval --model MODEL", "needs --eval-data"),
        ("eval --model MODEL --eval-data d.jsonl --out .", "something other than an evaluation"),
        ("report .", "is not a run"),
        ("train --lr nan", "--lr must be"),
        ("train nothing.toml", "nothing.toml cannot be read"),
        ("train typo.toml", "lora.rnak is not a setting. Did you mean lora.rank?"),
        ("train type.toml", "steps must be a whole number, not '3'"),
        ("train --model ./nowhere --data d.jsonl", "neither a folder nor a hub id"),
        ("train --model MODEL --data nothing.jsonl", "nothing.jsonl cannot be read"),
        ("train --model MODEL --data d.jsonl --reward nothing.py:f", "there is no file"),
        ("train --model MODEL --data d.jsonl --lora.targets qproj", "Did you mean q_proj?"),
        ("train --model MODEL --data d.jsonl --max-new-tokens 5000", "4096 positions"),
        ("train --model MODEL --data d.jsonl --max-prompt-tokens 2", "Raise --max-prompt-tokens"),
        ("train --model MODEL --data d.jsonl --eval-data d.jsonl d.jsonl", "eval/d is taken"),
        ("train --model MODEL --data d.jsonl --out d.jsonl", "cannot be used as a folder"),
        ("train qwen3.5-5b", "qwen3.5-5b is neither a recipe file nor one of qwen"),
        ("train --model MODEL --data d.jsonl --adapter . --lora.rank 3", "Leave out the --lora flags"),
        ("train --model MODEL --data d.jsonl --adapter .", "has no adapter_config.json"),
        ("export . dest", "neither a run with a checkpoint"),
        ("export . dest --merge --sglang", "Choose one"),
        ("synth . dest", "has no config.json"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause_and_starts_no_run(models, capsys, arguments, message):
    Path("typo.toml").write_text("[lora]\nrnak = 1")
    Path("type.toml").write_text('steps = "3"')
    assert main(arguments.replace("MODEL", str(models("text"))).split()) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error and not Path("runs").exists()


def test_synth_writes_a_checkpoint_that_opens():
    Path("config.json").write_text(json.dumps(CONFIGS["llama"]))
    assert main(["synth", ".", "made", "--quant", "awq", "--layers", "1"]) == 0
    assert Checkpoint(Path("made")).is_quantized("model.layers.0.mlp.up_proj")


def test_a_terminal_gets_one_live_line():
    screen = io.StringIO()
    row = {"train/step": 1, "train/train_rollout_logprob_max_diff": 0.0, "perf/step_time": 1.0}
    with ProgressLine(0, 9, Console(file=screen, force_terminal=True, width=120)) as progress:
        for step in range(1, 10):
            progress.show(row | {"step": step, "rollout/raw_reward": step / 10, "rollout/response_len/mean": 5})
    assert screen.getvalue().count("\n") == 1 and "reward 0.900  length 5  logprob diff 0" in screen.getvalue()


def test_each_command_has_its_own_help_and_there_is_a_version(capsys):
    helps = {}
    for command in ("train", "check", "eval", "verify"):
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        helps[command] = capsys.readouterr().out
    assert [command for command, text in helps.items() if "Train a LoRA" in text] == ["train"]
    assert [command for command, text in helps.items() if "--lr " in text] == ["train", "check"]
    assert "--gpu-memory" in helps["check"] and "--eval-data" in helps["eval"] and "--adapter" in helps["verify"]
    assert main(["--version"]) == 0 and re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_an_uploaded_working_directory_resumes_its_run_whatever_path_ray_gives_it(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    outs = []
    for session, data in (("first", "d.jsonl"), ("second", "d.jsonl"), ("second", "other/d.jsonl")):
        copy = tmp_path / session / "working_dir_files" / f"package-{session}"
        (copy / "model").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(copy)
        outs.append(parse_settings(["--model", "model", "--data", data, "--reward", "r.py:f", "--tools", "t"]).out)
    assert outs[0] == outs[1] != outs[2] and outs[0].startswith(f"{tmp_path}/lockstep/runs/")


def test_a_rows_terminal_escapes_are_shown_and_not_obeyed(models, capsys):
    row = {"prompt": "Q\x1b]0;title\x07\x9b2J\u202e", "label": "1"}
    Path("d.jsonl").write_text(json.dumps(row))
    Path("r.py").write_text("def reward(sample): raise ValueError(sample.prompt)")
    assert main(["check", "--model", str(models("text")), "--data", "d.jsonl", "--reward", "r.py:reward"]) == 2
    for text in capsys.readouterr():
        assert r"Q\x1b]0;title\x07\x9b2J\u202e" in text and text.replace("\n", "").isprintable()


def test_the_help_shows_no_key_from_a_recipe(capsys):
    Path("r.toml").write_text('reward = "http://localhost/s?key=s3cr3t"')
    with pytest.raises(SystemExit):
        main(["train", "r.toml", "--help"])
    shown = capsys.readouterr().out
    assert "localhost/s?key=" in shown and "s3cr3t" not in shown


def test_help_and_a_typo_do_not_wait_for_torch():
    script = """import contextlib, sys
from lockstep.launch.cli import COMMANDS, main
for command in COMMANDS:
    for flag in ("--help", "--typo"):
        with contextlib.suppress(SystemExit):
            main([command, flag])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=60)
