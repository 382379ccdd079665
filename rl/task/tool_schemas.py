"""Finds the user's environment, and the tools that the model is told of: the environment's and those in a file."""

import copy
import inspect
import json
from collections.abc import MutableMapping, MutableSequence, MutableSet
from pathlib import Path
from typing import Any

import cloudpickle

from lockstep.rl.backslashes import check_backslashes
from lockstep.rl.chat.tool_calls import Schemas
from lockstep.rl.errors import UserError
from lockstep.rl.pool.user_code import user_traceback
from lockstep.rl.rewards.loading import load_object
from lockstep.rl.task.environment import Environment


def load_environment(given: Any) -> Environment | None:
    """From a spec, a class or an instance: the instance that every episode starts from."""
    if given is None:
        return None
    found = load_object(given, "--environment") if isinstance(given, str) else given
    if not issubclass(found if inspect.isclass(found) else type(found), Environment):
        raise UserError(f"--environment {given} must be a subclass of lockstep.Environment, or an instance of one.")
    try:
        environment: Any = found() if inspect.isclass(found) else found
        _own_mutable_state(environment)
        cloudpickle.dumps(environment)
    except Exception as error:
        raise UserError(f"--environment {given} cannot be made and pickled:\n{user_traceback(error)}") from None
    for name in ("step", "reward", "tools"):
        if not callable(member := getattr(environment, name, len)) or hasattr(member, "is_tool"):
            raise UserError(
                f"--environment {given}: Lockstep calls `{name}`, so a tool or an attribute needs another name."
            )
    if type(environment).step is Environment.step and not environment.tools():
        raise UserError(f"--environment {given} has neither a method marked @tool nor a step method of its own.")
    return environment


def _own_mutable_state(environment: Environment) -> None:
    """A list on the class would stay in a worker, and be shared by the episodes that happen to run there."""
    for name, value in inspect.getmembers_static(type(environment)):
        if isinstance(value, MutableSequence | MutableMapping | MutableSet) and not name.startswith("__"):
            vars(environment).setdefault(name, copy.deepcopy(value))


def schemas_of(environment: Environment | None) -> Schemas:
    if environment is None:
        return []
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        schemas = [get_json_schema(method) for method in environment.tools().values()]
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(f"A tool needs annotations, and a docstring with an Args section: {error}") from None
    for name, method in environment.tools().items():
        check_backslashes(f"The docstring of the tool {name}", method.__doc__)
    return schemas


def read_tools(path: Path) -> Schemas:
    try:
        tools = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"--tools {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        fix = " Write each backslash twice." if "escape" in str(error) else ""
        raise UserError(f"--tools {path} is not JSON: {error}.{fix}") from None
    if not (isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"--tools {path} must hold a list of JSON schemas.")
    check_backslashes(f"--tools {path}", tools)
    return tools
