import asyncio
import inspect
import pickle
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.calculator import Calculator
from lockstep import Environment, tool
from lockstep.rl.errors import UserError
from lockstep.rl.task.environment import take_step
from lockstep.rl.task.tool_schemas import load_environment, read_tools, schemas_of
from tests.samples import scored


class Shop(Environment):
    @tool
    async def buy(self, items: list[str], count: int = 1, note: str = "") -> str:
        """Buy things.

        Args:
            items: what
            count: how many
            note: why
        """
        return repr((items, 12 // count, note))


def observed(environment, response):
    result = take_step(environment, replace(scored(0).sample, response=response))
    return [message["content"] for message in (asyncio.run(result) if inspect.isawaitable(result) else result)[1]]


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("response", "answers"),
    [
        (xml("buy", items='["a"]', count=3, note=7), ["(['a'], 4, '7')"]),
        ('So: <tool_call>{"name": "buy", "arguments": {"items": []}}</tool_call>' * 2, ["([], 12, '')"] * 2),
        ("No call.", []),
        (f"<think>{xml('buy', items=[])}", []),
        (f"<think>{xml('buy', items=[])}</think>No call.", []),
        (xml("sell"), ["Error: there is no tool sell; there is buy"]),
        (xml("buy"), ["Error: missing a required argument: 'items'"]),
        (xml("buy", items=[], count="some"), ["Error: count must be int"]),
        ("<tool_call>[1]</tool_call>", ["Error: the call is not a name with arguments"]),
        ("<tool_call>{", ["Error: the call has no </tool_call>"]),
    ],
)
def test_calls_are_run_and_the_models_mistakes_are_told_to_it(response, answers):
    assert observed(Shop(), response) == answers


def test_a_fault_in_a_tool_is_not_hidden_from_its_author():
    with pytest.raises(ZeroDivisionError):
        observed(Shop(), xml("buy", items=[], count=0))


@given(expression=st.text("0123456789+-*/(). e_j\0x", max_size=12) | st.sampled_from(["9**9**9", "1e999", "-" * 999]))
def test_the_calculator_answers_whatever_it_is_asked(expression):
    (answer,) = observed(calculator := Calculator(), xml("calculate", expression=expression))
    assert calculator.has_calculated != answer.startswith("Error")


def test_the_calculator_calculates():
    assert observed(Calculator(), xml("calculate", expression="-(0.1 + 0.2) * 10 / 2")) == ["-1.5"]


def test_a_tools_schema_comes_from_its_signature():
    (schema,) = schemas_of(Shop())
    parameters = schema["function"]["parameters"]
    assert (list(parameters["properties"]), parameters["required"]) == (["items", "count", "note"], ["items"])


class Locked(Shop):
    def __init__(self):
        self.lock = threading.Lock()


class Shadowing(Shop):
    reward = 0.0


class Remembering(Environment):
    seen = []  # noqa: RUF012

    def step(self, sample):
        self.seen.append(sample.response)
        return str(self.seen)


def test_a_list_on_the_class_does_not_outlive_its_episode():
    start = pickle.dumps(load_environment(Remembering))
    assert [observed(pickle.loads(start), turn) for turn in "ab"] == [["['a']"], ["['b']"]]


class Undescribed(Environment):
    @tool
    def go(self, where): ...


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict, "subclass of"),
        (Environment, "neither a method"),
        (Locked, "cannot pickle"),
        (Undescribed, "docstring"),
        (Shadowing, "calls `reward`"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_at_the_start(given, message):
    with pytest.raises(UserError, match=message):
        schemas_of(load_environment(given))


@pytest.mark.parametrize(("text", "message"), [("[{", "not JSON"), ("{}", "list of JSON schemas")])
def test_a_bad_tools_file_is_refused(tmp_path, text, message):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_tools(tmp_path / "tools.json")


@pytest.mark.parametrize(("response", "score"), [("It is 1,408.", 1), ("1408.0", 1), ("0.1408", 0), ("-1408", 0)])
def test_the_calculator_rewards_the_whole_last_number(response, score):
    assert Calculator().reward(replace(scored(0).sample, response=response, label="1408"))["correct"] == score


def test_the_calculator_does_not_cut_a_long_expression_short():
    assert observed(Calculator(), xml("calculate", expression="1" + "+10" * 100)) == ["Error: that is too long"]
