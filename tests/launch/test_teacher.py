"""Opening and checking a teacher, and `lockstep.Policy` with one. All but the last test use the fake engines."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lockstep
from lockstep.launch.settings.resolve import settings_from
from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import write_adapter_folder
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.origin import Origin
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.task.model import open_policy_model
from tests.fakes import fake_workers
from tests.launch.isolated import Isolated
from tests.models import CONFIGS, VOCAB, edited_copy, make_model, model_spec, random_adapter

DATA = [lockstep.Datum([1, 2], [3, 4, 5], mask=[1, 0, 1])]


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    """Checkpoints and adapters by name. The student is `text`."""
    root = tmp_path_factory.mktemp("teachers")
    found = {name: models(name) for name in ("text", "llama", "moe", "wide-dense")}
    found["copy"] = shutil.copytree(models("text"), root / "copy")
    found["short"] = edited_copy(models("llama"), root / "short", max_position_embeddings=100)
    found["odd-layers"] = make_model(root / "odd", CONFIGS["llama"] | {"num_hidden_layers": 3})

    for name, edit in {
        "swapped": lambda tokenizer: tokenizer["model"]["vocab"].update(a=65, b=64),
        "renamed": lambda tokenizer: tokenizer["added_tokens"][1].update(content="<|begin|>"),
    }.items():
        found[name] = shutil.copytree(models("llama"), root / name)
        tokenizer = json.loads((found[name] / "tokenizer.json").read_text())
        edit(tokenizer)
        (found[name] / "tokenizer.json").write_text(json.dumps(tokenizer))

    for name, base, seed in [("one", "text", 1), ("two", "text", 2), ("fresh", "text", None), ("llamas", "llama", 1)]:
        spec = model_spec(models(base), ("v_proj",), rank=3)
        tensors = spec.adapter.fresh(0) if seed is None else random_adapter(spec, seed)
        checkpoint = Checkpoint(spec.folder)
        found[name] = root / name
        write_adapter_folder(
            found[name], Adapter(spec.adapter, tensors), checkpoint, Origin.of(checkpoint, "", None, 0)
        )
    found["reseeded"] = make_model(root / "reseeded", "text", seed=1)
    return found


@pytest.fixture
def settings(folders):
    def settings(**named):
        named = {"model": "text"} | named
        return {key: folders.get(value, value) if isinstance(value, str) else value for key, value in named.items()}

    return settings


@pytest.fixture
def open_teacher(settings):
    return lambda **named: open_policy_model(settings_from("policy", None, settings(**named)), is_trained=True).teacher


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"teacher": "swapped"}, "another vocabulary.* 2 of 259 ids differ: 64 is 'a' to the student, and 'b' to"),
        ({"teacher": "renamed"}, r"257 is '<\|im_start\|>' to the student, and '<\|begin\|>' to the teacher"),
        ({"teacher": "short"}, "has 100 positions, and a prompt with its response may have 3072"),
        ({"teacher": "absent"}, "--teacher absent is neither a folder nor a hub id"),
        ({"teacher_adapter": "llama"}, "has no adapter_config.json"),
        ({"teacher_adapter": "llamas"}, "not the model that the adapter .* was trained on, which was --teacher "),
        ({"teacher": "reseeded", "teacher_adapter": "one"}, "not the model that the adapter"),
        ({"teacher": "text"}, "nothing to teach"),
        ({"teacher": "copy"}, "nothing to teach"),
        ({"teacher_adapter": "fresh"}, "nothing to teach"),
        ({"teacher_adapter": "one", "adapter": "one"}, "nothing to teach"),
        ({"teacher_adapter": "one", "teacher_revision": "main"}, "--teacher-revision needs --teacher"),
        (
            {"teacher": "odd-layers", "trainer": {"pp": 2}},
            "The teacher runs .* --trainer.pp 2 does not divide .* 3 layers",
        ),
        ({"model": "wide-dense", "teacher": "text", "trainer": {"tp": 4}}, "The teacher runs .* 2 Gated DeltaNet key"),
        ({"teacher": "moe", "trainer": {"dp": 4, "ep": 4}}, "The teacher runs .* 6 experts"),
        ({"teacher": "llama", "trainer": {"dp": 2, "ep": 2}}, "shards the experts, and the model has none"),
    ],
)
def test_an_unsuitable_teacher_is_refused(open_teacher, named, message):
    with pytest.raises(UserError, match=message):
        open_teacher(**named)


@pytest.mark.parametrize(
    ("named", "shares_base"),
    [
        ({"teacher_adapter": "one"}, True),
        ({"teacher": "copy", "teacher_adapter": "one", "adapter": "two"}, True),
        ({"teacher": "text", "adapter": "one"}, True),
        ({"teacher": "reseeded", "teacher_adapter": "one", "other_base": True}, False),
        ({"teacher": "short", "max_prompt_tokens": 60, "max_new_tokens": 40}, False),
        ({"teacher": "moe", "trainer": {"dp": 2, "ep": 2}}, False),
    ],
)
def test_a_teacher_shares_the_base_only_if_it_has_the_students_weights(open_teacher, folders, named, shares_base):
    teacher = open_teacher(**named)
    assert teacher.shares_base == (teacher.checkpoint.folder == folders["text"]) == shares_base
    assert ("the student's own copy" in str(teacher)) == shares_base


def test_an_evaluation_needs_no_teacher(settings):
    config = settings_from("policy", None, settings())
    assert open_policy_model(replace(config, teacher="absent"), is_trained=False).teacher is None


def test_the_digests_follow_the_teachers_weights_and_its_adapter(open_teacher):
    first = open_teacher(teacher_adapter="one").digests()

    def changed(**named):
        return [name for name, digest in open_teacher(**named).digests().items() if digest != first[name]]

    assert changed(teacher="copy", teacher_adapter="one") == []
    assert changed(teacher_adapter="two") == changed(teacher="text", adapter="one") == ["teacher's adapter"]
    assert changed(teacher="reseeded", teacher_adapter="one", other_base=True) == ["teacher"]


@pytest.fixture
def open_policy(settings, monkeypatch):
    monkeypatch.setattr("lockstep.launch.policy.running_workers", fake_workers)
    return lambda **named: lockstep.Policy(**settings(**named))


def test_a_replaced_trainer_gets_the_teachers_adapter_again(open_policy, tmp_path):
    with open_policy(teacher_adapter="one") as policy, open_policy(teacher_adapter="two") as other:
        (before,) = policy.logprobs(DATA, teacher=True)
        assert before.count_nonzero() == 2 and before[1] == 0
        assert not torch.equal(before, other.logprobs(DATA, teacher=True)[0])
        policy.save(tmp_path)
        policy.load(tmp_path)
        assert torch.equal(before, policy.logprobs(DATA, teacher=True)[0])


def test_an_id_that_only_pads_the_students_embedding_is_the_teachers_last(open_policy):
    with open_policy(teacher="wide-dense") as policy:
        data = [lockstep.Datum([token], [token, 7]) for token in (VOCAB - 1, VOCAB - 2, VOCAB - 3)]
        beyond, last, other = policy.logprobs(data, teacher=True)
    assert torch.equal(beyond, last) and not torch.equal(last, other)


def test_what_a_teacher_cannot_score_is_refused(open_policy):
    with open_policy() as policy, pytest.raises(UserError, match="has no teacher"):
        policy.logprobs(DATA, teacher=True)
    with open_policy(teacher="short", max_prompt_tokens=10, max_new_tokens=10) as policy:
        with pytest.raises(UserError, match="either reference=True or teacher=True"):
            policy.logprobs(DATA, teacher=True, reference=True)
        with pytest.raises(UserError, match="Datum 0 has 101 tokens, and the teacher 100 positions"):
            policy.logprobs([lockstep.Datum([1] * 100, [2])], teacher=True)


@pytest.mark.slow
def test_on_ray_a_teacher_is_exact_and_a_trainer_without_a_sampler_is_replaced_with_it(models, tmp_path):
    script = Path(__file__).with_name("teacher_program.py")
    with Isolated([sys.executable, script, models("llama"), models("moe-text", "awq")], tmp_path) as command:
        output = command.finish()
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert "Starting the Megatron trainer on the CPU" in output
    assert seen["student_as_teacher"] == seen["student"] != seen["before"][0]
    assert seen["before"][1] == seen["teacher_as_student"]
    assert (seen["num_lost"], seen["afterwards"]) == (1, seen["before"])
