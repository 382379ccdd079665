"""A program as the agent: `--agent "command:PROGRAM ARGUMENTS"`. It is split as a shell would, and run without one."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lockstep.rl.agent.credentials import refuse_secrets
from lockstep.rl.agent.scripts import SCRIPT, is_interpreter, script_index
from lockstep.rl.agent.task import AgentTask
from lockstep.rl.errors import UserError
from lockstep.rl.pool.guard import describe_exit
from lockstep.rl.redaction import MARKER
from lockstep.rl.rewards.loading import resolve_spec
from lockstep.rl.rewards.results import as_json

PREFIX = "command:"
REWARD_FILE = "LOCKSTEP_REWARD_FILE"
SHOWN_LINES = 60  # of the end of a failed program's stderr
SHOWN_CHARACTERS = 4000
FOLLOW_SECONDS = 0.2
SHELL_OPERATORS = frozenset({"|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1"})


class CommandFailed(Exception):
    """Its text says how the program ended."""


@dataclass(frozen=True)
class Command:
    """Gets the task as JSON on its stdin. It may write a reward, as JSON, to the file that REWARD_FILE names."""

    words: tuple[str, ...]

    @classmethod
    def of(cls, spec: str) -> "Command":
        words = _split(spec)
        if operators := SHELL_OPERATORS.intersection(words):
            raise UserError(f"--agent {spec} has {min(operators)}, and no shell runs it. Put the line in a script.")
        if not shutil.which(words[0]):
            raise UserError(f"--agent {spec}: there is no program {words[0]}, or it is not executable.")
        index = script_index(words)
        # A launcher, such as `uv run --directory`, may look for the script elsewhere.
        if index and is_interpreter(words[0]) and SCRIPT.fullmatch(words[index]) and not _is_file(words[index]):
            raise UserError(f"--agent {spec}: there is no file {words[index]}.")
        return cls(tuple(words))

    def source(self) -> bytes:
        """Return the text of the program and of its script. A compiled program, such as python, is not read."""
        with Path(shutil.which(self.words[0]) or self.words[0]).open("rb") as file:
            program = file.read() if file.read(2) == b"#!" else b""
        index = script_index(self.words)
        script = Path(self.words[index]).read_bytes() if index and _is_file(self.words[index]) else b""
        return b"\0".join([program, script])

    def __call__(self, task: AgentTask) -> Any:
        folder = Path(tempfile.mkdtemp())  # within the episode's own, which is removed with it
        task_file = folder / "task.json"
        reward_file = folder / "reward.json"
        log_file = folder / "stderr.log"
        task_file.write_text(json.dumps(as_json(asdict(task))) + "\n")
        with task_file.open("rb") as stdin, log_file.open("wb") as stderr:
            task_file.unlink()  # it holds the key
            variables = os.environ | {REWARD_FILE: str(reward_file)}
            program = subprocess.Popen(self.words, stdin=stdin, stderr=stderr, env=variables)
        last_lines = deque[str](maxlen=SHOWN_LINES)
        for line in _follow(log_file, program):
            last_lines.append(line.decode(errors="replace").replace(task.api_key, MARKER))
            sys.stderr.write(last_lines[-1])
        tail = "".join(last_lines)[-SHOWN_CHARACTERS:]
        if program.returncode:
            raise CommandFailed(f"its program {describe_exit(program.returncode)}:\n{tail}".rstrip(":\n"))
        if not reward_file.exists():
            return None
        text = reward_file.read_text(errors="replace")
        try:
            return json.loads(text)
        except ValueError:
            raise CommandFailed(f"its program wrote a reward that is not JSON: {text!r:.200}") from None


def _follow(log_file: Path, program: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yield a program's lines as it writes them, until it ends. A pipe would stay open in any daemon that it leaves."""
    unfinished = b""
    with log_file.open("rb") as log:
        while program.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                program.wait(FOLLOW_SECONDS)
            *lines, unfinished = (unfinished + log.read()).split(b"\n")
            yield from (line + b"\n" for line in lines)
    yield unfinished


def is_command(agent: object) -> bool:
    return isinstance(agent, str) and agent.startswith(PREFIX)


def resolve_agent(spec: str) -> str:
    """Return the same agent, named in a way that holds in any working directory."""
    if not is_command(spec):
        return resolve_spec(spec)
    return _with_files_renamed(spec, _absolute)


def without_folders(spec: str) -> str:
    """Return a command as it stays when its program and its script move."""
    return _with_files_renamed(spec, lambda word: Path(word).name if word.startswith("/") else word)


def _with_files_renamed(spec: str, rename: Callable[[str], str]) -> str:
    words = _split(spec)
    if index := script_index(words):
        words[index] = rename(words[index])
    if "/" in words[0]:
        words[0] = rename(words[0])
    return PREFIX + shlex.join(words)


def _split(spec: str) -> list[str]:
    try:
        words = shlex.split(spec.removeprefix(PREFIX))
    except ValueError as error:
        raise UserError(f"The command of --agent cannot be split into words: {error}.") from None
    if not words:
        raise UserError(f'--agent {PREFIX} needs a program, as in "{PREFIX}python agent.py".')
    refuse_secrets(words)
    return words


def _absolute(word: str) -> str:
    """Links are not followed: a virtual environment's python is one."""
    path = os.path.expanduser(word)  # noqa: PTH111 (Path's raises for an unknown user)
    return str(Path(path).absolute()) if _is_file(path) else word


def _is_file(word: str) -> bool:
    return os.path.isfile(word)  # noqa: PTH113 (Path's raises for a word that is too long for a name)
