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
    """Return the instance that every episode starts from, given a spec, a class or an instance."""
    if given is None:
        return None
    found = load_object(given, "--environment") if isinstance(given, str) else given
    kind = found if inspect.isclass(found) else type(found)
    subject = f"--environment {given if isinstance(given, str) else kind.__name__}"
    if not issubclass(kind, Environment):
        raise UserError(f"{subject} must be a subclass of lockstep.Environment, or an instance of one.")
    try:
        environment: Any = found() if inspect.isclass(found) else found
        _own_mutable_state(environment)
        cloudpickle.dumps(environment)
    except Exception as error:
        raise UserError(f"{subject} cannot be made and pickled:\n{user_traceback(error)}") from None
    for name in ("step", "reward", "tools"):
        if hasattr(environment, name) and not _is_plain_method(getattr(environment, name)):
            raise UserError(f"{subject}: Lockstep calls `{name}`, so a tool or an attribute needs another name.")
    if kind.step is Environment.step and not environment.tools():
        raise UserError(f"{subject} has neither a method marked @tool nor a step method of its own.")
    return environment


def _is_plain_method(member: Any) -> bool:
    return callable(member) and not hasattr(member, "is_tool")


def _own_mutable_state(environment: Environment) -> None:
    """Copy the class's lists, dicts and sets to the instance, or the episodes in one worker would share them."""
    for name, value in inspect.getmembers_static(type(environment)):
        if isinstance(value, MutableSequence | MutableMapping | MutableSet) and not name.startswith("__"):
            vars(environment).setdefault(name, copy.deepcopy(value))


def schemas_of(environment: Environment | None) -> Schemas:
    """Describe each tool as a JSON schema, from its annotations and its docstring."""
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
    """Read the JSON schemas in the file of --tools."""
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
