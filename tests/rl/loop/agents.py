"""Agents for tests. They use the standard library alone, so that an episode starts at once."""

import ctypes
import json
import os
import secrets
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path


def ask(task, messages, key=None, **body):
    request = urllib.request.Request(
        f"{task.base_url}/chat/completions",
        json.dumps({"model": task.model, "messages": messages, "max_tokens": 3, **body}).encode(),
        {"Authorization": f"Bearer {key or task.api_key}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def forking(task):
    """Makes parallel calls that arrive in any order, and then starts afresh."""
    start = [*task.messages, ask(task, task.messages)]

    def fork(text):
        time.sleep(secrets.randbelow(20) / 1000)
        return ask(task, [*start, user(text)])["content"] or ""

    with ThreadPoolExecutor(2) as threads:
        replies = list(threads.map(fork, "ab"))
    last = ask(task, [user("sum")])["content"] or ""
    return {"length": len("".join([*replies, last]).encode()) / 10, "seed": task.seed % 7}


def forking_late(task):
    """Forks after enough tokens for the trainer to share them."""
    task.messages.insert(0, {"role": "system", "content": f"{task.seed:080}"})
    return forking(task)


def summarizing(task):
    """Leaves its reward to the run."""
    first = ask(task, task.messages)
    ask(task, [*task.messages, first, user("more")])
    ask(task, [user("the summary")])


def forgetful(task):
    """Returns None in the episodes with an odd seed, after a conversation that runs out of tokens."""
    reply = ask(task, task.messages)
    if task.seed % 2 == 0:
        return 1
    with suppress(urllib.error.HTTPError):
        ask(task, [*task.messages, reply, user("long" * 50)])
    return None


def unlucky(task):
    """Ends as its row says, in the episodes with an odd seed."""
    fate = task.metadata["fate"] if task.seed % 2 else None
    if fate == "silent":
        return 1
    messages = [*task.messages, ask(task, task.messages)]
    if fate == "segfault":
        ctypes.string_at(0)
    if fate == "hang":
        time.sleep(300)
    while fate == "overrun":
        messages += [user("more"), ask(task, [*messages, user("more")])]
    if fate == "overrun beside a reply":
        with ThreadPoolExecutor(1) as threads:
            calls = [threads.submit(ask, task, [*messages, user(text)]) for text in ("long" * 50, "short")]
        calls[0].result()
    while fate == "runaway":
        ask(task, [user(secrets.token_hex(4))])
    return 1 + task.seed % 5


def compacting(task):
    """Overruns its tokens, starts afresh, and then has a bug."""
    with suppress(urllib.error.HTTPError):
        ask(task, [*task.messages, ask(task, task.messages), user("long" * 50)])
    ask(task, [user("the summary")])
    return task.lable


def swallowing(task):
    """Catches the errors of two calls that are refused. In the episodes with an odd seed it makes no other."""
    with suppress(urllib.error.HTTPError):
        ask(task, task.messages, presence_penalty=1.5)
    with suppress(urllib.error.HTTPError):
        ask(replace(task, base_url=f"{task.base_url}/elsewhere"), task.messages)
    if task.seed % 2 == 0:
        ask(task, task.messages)
    return 1


def keeping_keys(task):
    """Tries the key of every episode before it. Run one at a time."""
    folder = Path(task.metadata["folder"])
    for key in [*os.listdir(folder), "sk-made-up"]:  # noqa: PTH208
        try:
            ask(task, task.messages, key)
        except urllib.error.HTTPError as error:
            assert error.code == 401
        else:
            raise AssertionError("another key was taken")
    (folder / task.api_key).touch()
    ask(task, task.messages)
    if task.seed % 3 == 0:
        raise ValueError(task.api_key)
    return task.seed % 5
