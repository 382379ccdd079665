import json

import pytest

from lockstep.launch.settings.recipe_files import read_recipe
from lockstep.launch.settings.resolve import settings_from
from lockstep.rl.backslashes import check_backslashes, lost_backslash
from lockstep.rl.config import Config
from lockstep.rl.data.rows import read_rows
from lockstep.rl.errors import UserError
from lockstep.rl.task.tool_schemas import read_tools
from tests.rl.data.test_files import jsonl, parquet, table

LOST = [
    ("Use \boxed{}.", "boxed"),
    ("\frac12", "frac"),
    ("\tfrac12", "tfrac"),
    ("2 \times 3", "times"),
    ("5\text{ cm}", "text"),
    ("(1\right)", "right"),
    ("x \neq 0", "neq"),
    ("if a\neq b", "neq"),
    ("as x \to 0", "to"),
    ("Let $\nu = 3$.", "nu"),
    ("Find $2\tau$.", "tau"),
    ("\tan(x)", "tan"),
    ("\alpha + 1", "alpha"),
    ("\vec{v}", "vec"),
    ("\bcancel{2}", "bcancel"),
]
ORDINARY = [
    "name\tage\nAnn\t3\r\nto\tbe",
    "def f():\n\text = 1\n\tan = 2\n\treturn ext\neq = Eq(x, 1)\neq1 = 2\nu = 3\ne = 4",
    "func f(x float64) {\n\tfrac := x - 1\n}",
    "x + y = 1\neq 2: x - y = 0",
    "It costs $5\nu know, not $6.",
    "echo $a\nu=$b",
    "$$\nu = 3\n$$ and \\[\ne^x\n\\]",
    "lines that run\nparallel, if one\nexists in\nmid air",
    "a) 1\ne) 5\not her",
    "The end.\fChapter 2\x1b]0;title\ahello",
    r"\boxed{\frac{1}{2}} \times \neq",
]


@pytest.mark.parametrize(("text", "command"), LOST)
def test_a_command_that_lost_its_backslash_is_named_with_the_fix(text, command):
    assert f"Write \\\\{command}," in lost_backslash(text)


@pytest.mark.parametrize("text", ORDINARY)
def test_real_tabs_line_breaks_and_code_are_accepted(text):
    assert lost_backslash(text) is None


def test_real_solutions_are_accepted(real):
    for row in json.loads((real / "data/math500/math500_test.json").read_text()):
        check_backslashes("It", row)


@pytest.mark.parametrize("save", [jsonl, table, parquet])
@pytest.mark.parametrize("column", ["prompt", "label"])
@pytest.mark.parametrize("text", ["\frac{1}{2}", "2 \times 3", "(1\right)"])
def test_a_row_is_refused_in_every_format(tmp_path, save, column, text):
    good = {"prompt": "a\tb\nc", "label": "1"}
    content = save([good, good | {column: f'"{text}"'}])
    (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError, match=f"has a {column} that has a .* was meant"):
        read_rows(str(tmp_path / "data"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'system_prompt = "Use \boxed{}."', r"system_prompt has a backspace where \\boxed was meant.*single quotes"),
        (r'reward = "regex:\byes\b"', "reward has a backspace"),
        (r'system_prompt = "\sqrt{2}"', "single quotes"),
    ],
)
def test_a_recipe_is_refused(tmp_path, line, message):
    (tmp_path / "recipe.toml").write_text(line)
    with pytest.raises(UserError, match=message):
        read_recipe(tmp_path / "recipe.toml", Config())


def test_a_run_that_was_trained_with_the_slip_still_opens(tmp_path):
    (tmp_path / "config.toml").write_text(r'system_prompt = "\boxed"')
    (tmp_path / "run.json").write_text("{}")
    assert read_recipe(tmp_path / "config.toml", Config()).system_prompt == "\boxed"


def test_a_python_keyword_is_refused():
    with pytest.raises(UserError, match="prompt_template has a form feed"):
        settings_from("train", None, {"prompt_template": "{question} \frac{a}{b}"})


def test_a_tools_file_is_refused(tmp_path):
    (tmp_path / "tools.json").write_text(r'[{"name": "f", "description": "Takes \frac{a}{b}."}]')
    with pytest.raises(UserError, match=r"tools\.json has a form feed"):
        read_tools(tmp_path / "tools.json")
