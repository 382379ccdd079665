"""The guards on prompts, as a run meets them when it opens its inputs."""

import json
import shutil
from types import SimpleNamespace

import pytest

from lockstep import Environment, tool
from lockstep.launch.settings.recipe_files import read_recipe
from lockstep.rl.chat.byte_tokenizer import CHATML
from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import write_adapter_folder
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.origin import Origin
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.task.task import UserCode, open_task
from tests.models import model_spec
from tests.rl.chat.test_tool_calls import BARE, template_with

ROW = {"question": "Q", "answer": "1"}


class Clock(Environment):
    @tool
    def now(self) -> str:
        """Tell the time."""
        return "noon"


@pytest.fixture
def opened(models, tmp_path):
    model = shutil.copytree(models("text"), tmp_path / "model")

    def open_and_close(template=CHATML, rows=(ROW,), eval_rows=(), environment=None, **changes):
        (model / "chat_template.jinja").write_text(template)
        (tmp_path / "train.json").write_text(json.dumps(rows))
        (tmp_path / "test.json").write_text(json.dumps(eval_rows))
        settings = {
            "model": str(model),
            "data": str(tmp_path / "train.json"),
            "eval_data": (str(tmp_path / "test.json"),) if eval_rows else (),
            "reward": "exact",
            "max_new_tokens": 8,
            "prompts_per_step": 1,
        }
        with open_task(Config(**settings | changes), UserCode(environment=environment), with_weights=False) as task:
            return task

    return open_and_close


def test_the_date_and_the_prompt_template_reach_the_prompts(opened):
    template = "{{ strftime_now('%Y') }}" + CHATML
    task = opened(template, eval_rows=[ROW], date="1999-05-01", prompt_template="{prompt}!")
    (drawn,), _ = task.prompts.take(0, 1, seed=0)
    assert drawn.rendered == task.eval_prompts["test"][0].rendered
    assert drawn.rendered.startswith("1999<|im_start|>user\nQ!<")
    assert "tokenizer" in task.digests()


def test_a_recipe_may_give_the_date_without_quotes(tmp_path):
    (tmp_path / "recipe.toml").write_text("date = 2024-02-29")
    assert read_recipe(tmp_path / "recipe.toml", Config()).date == "2024-02-29"


TEMPLATED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"date": "01/02/2026", "model": "never opened"}, "--date must be a day as YYYY-MM-DD"),
        ({"eval_rows": [ROW, ROW | {"question": "x" * 50}], "max_prompt_tokens": 40}, "--max-prompt-tokens 69"),
        ({"eval_rows": [ROW | {"question": TEMPLATED}]}, r"test\.json.*chat markup already"),
        ({"rows": [ROW | {"question": TEMPLATED}], "prompt_template": "a {prompt} b"}, "chat markup already"),
        ({"system_prompt": TEMPLATED}, "--system-prompt.*chat markup already"),
        ({"template": template_with("{{ c.name }}()"), "environment": Clock}, "does not read back"),
        ({"template": template_with("{{ c.name }}()"), "rows": [ROW | {"tools": [{"name": "f"}]}]}, "not read back"),
    ],
)
def test_what_the_model_would_get_wrongly_is_refused_at_the_start(opened, changes, message):
    with pytest.raises(UserError, match=message):
        opened(**changes)


@pytest.mark.parametrize(("template", "is_call"), [(template_with(BARE), True), (CHATML, False)])
def test_the_environment_reads_calls_as_the_template_writes_them(opened, template, is_call):
    environment = opened(template, environment=Clock).environment
    answer = environment.step(SimpleNamespace(response='{"name": "now", "parameters": {}}', rendered_prompt=""))
    assert (answer is not None) == is_call
    if answer:
        answer.close()


def test_a_data_sets_only_split_is_not_both_trained_and_evaluated_on_unasked(opened, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "train.json").write_text(json.dumps([ROW]))
    with pytest.raises(UserError, match="evaluated on its training rows"):
        opened(data=str(folder), eval_data=(str(folder),))
    assert opened(data=str(folder), eval_data=(f"{folder}:train",)).eval_prompts.keys() == {"set-train"}


def test_an_adapter_that_was_saved_with_another_chat_template_needs_the_users_word(opened, tmp_path):
    model = Checkpoint(tmp_path / "model")
    spec = model_spec(model.folder).adapter
    write_adapter_folder(tmp_path / "sft", Adapter(spec, spec.fresh(0)), model, Origin.of(model, "model", None, None))
    adapter = str(tmp_path / "sft")
    opened(template="{# spelled otherwise #}" + CHATML, adapter=adapter)
    other = CHATML.replace("{{ message.role }}", "{{ message.role }}:")
    with pytest.raises(UserError, match="another chat template"):
        opened(template=other, adapter=adapter)
    opened(template=other, adapter=adapter, other_base=True)
