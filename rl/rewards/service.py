"""The reward at a URL: posts each sample as Miles' and slime's remote reward does, and takes the JSON reply."""

import asyncio
import json
import os
import socket
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rl.errors import UserError
from rl.rewards.miles import miles_metadata
from rl.samples import Sample

TOKEN_VARIABLE = "LOCKSTEP_REWARD_TOKEN"
CONNECT_SECONDS = 5.0
PAUSES = (0.5, 1.0, 2.0)  # before each retry
LONGEST_PAUSE = 15.0  # that a Retry-After header can ask for


class ServiceError(Exception):
    pass


@dataclass(frozen=True)
class Service:
    url: str
    pauses: tuple[float, ...]
    needs_label = False

    async def __call__(self, sample: Sample) -> Any:
        """The pool's time limit covers all attempts, so only connecting has one of its own."""
        fields = {"prompt": sample.rendered_prompt, "response": sample.response, "label": sample.label}
        fields |= {"metadata": miles_metadata(sample.metadata)} | ({"turns": sample.turns} if sample.turns else {})
        body, token = json.dumps(fields, default=str), os.environ.get(TOKEN_VARIABLE, "").strip()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        limits = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
        async with aiohttp.ClientSession(headers=headers, timeout=limits) as session:
            for pause in (*self.pauses, None):
                asked = ""
                try:
                    async with session.post(self.url, data=body, allow_redirects=False) as reply:
                        status, text = reply.status, await reply.text(errors="replace")
                        asked = reply.headers.get("Retry-After", "")
                except aiohttp.ClientError as error:
                    problem = f"gave no answer ({type(error).__name__}: {error})"
                else:
                    if status < 500 and status not in (408, 429):
                        return self._value(status, text)
                    problem = f"answered {status} {text[:300]!r}"
                if pause is not None:
                    await asyncio.sleep(min(int(asked), LONGEST_PAUSE) if asked.isdecimal() else pause)
        raise ServiceError(f"{self.url} {problem}, on the last of {len(self.pauses) + 1} attempts")

    def _value(self, status: int, text: str) -> Any:
        if status >= 300:
            hint = f". Put its bearer token in ${TOKEN_VARIABLE}." if status in (401, 403) else ""
            raise ServiceError(f"{self.url} answered {status} {text[:300]!r}{hint}")
        try:
            return json.loads(text)
        except ValueError:
            raise ServiceError(f"{self.url} answered {text[:300]!r}, which is not JSON") from None


def build(url: str) -> Service:
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise UserError(f"--reward {url} is not a URL: {error}.") from None
    if "@" in parts.netloc:
        raise UserError(f"A password in --reward would be saved with the run. Put a bearer token in ${TOKEN_VARIABLE}.")
    if not parts.hostname:
        raise UserError(f"--reward {url} names no host.")
    try:
        socket.create_connection((parts.hostname, port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UserError(f"--reward {url} cannot be reached: {error}. Start the service first.") from None
    return Service(url, PAUSES)
