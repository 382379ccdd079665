"""The reward at a URL: posts each sample as Miles' and slime's remote reward does, and takes the JSON reply."""

import asyncio
import json
import os
import socket
import time
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import aiohttp

from lockstep.rl.errors import UserError
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import with_data_urls
from lockstep.rl.redaction import MARKER, has_hidden_secrets, hide_secrets, query_values, scrub
from lockstep.rl.rewards.miles import miles_metadata
from lockstep.rl.rewards.results import BadResult, Result, read_result
from lockstep.rl.samples import Sample

TOKEN_VARIABLE = "LOCKSTEP_REWARD_TOKEN"
CONNECT_SECONDS = 5.0
PAUSES = (0.5, 1.0, 2.0)  # before each retry
LONGEST_PAUSE = 15.0  # that a Retry-After header can ask for
SHOWN_CHARACTERS = 300
# With these a service says that it did not take the request. A gateway's 502 or 504 is also what a response gets that
# crashes or stalls the grader behind it.
TURNED_AWAY = (408, 429, 503)


@dataclass(frozen=True)
class _Attempt:
    result: Result
    may_retry: bool = False
    asked_pause: float | None = None


@dataclass(frozen=True)
class Service:
    """The reward at a URL. It returns its failures, so that no library's text or traceback can show the URL."""

    url: str = field(repr=False)
    pauses: tuple[float, ...]
    timeout: float  # the pool's limit on a call, which covers all attempts

    async def __call__(self, sample: Sample) -> Result:
        """Scores a sample. The service was unreachable only if no attempt got through to it."""
        connect_seconds = min(CONNECT_SECONDS, self.timeout / 4)
        last_start = time.monotonic() + self.timeout - 2 * connect_seconds  # a later attempt might end as a time-out
        limits = aiohttp.ClientTimeout(total=None, connect=connect_seconds)
        body = _body(sample)
        async with aiohttp.ClientSession(timeout=limits) as session:
            attempts = [await self._post(session, body)]
            for usual_pause in self.pauses:
                last = attempts[-1]
                pause = usual_pause if last.asked_pause is None else last.asked_pause
                if not last.may_retry or time.monotonic() + pause > last_start:
                    break
                await asyncio.sleep(pause)
                attempts.append(await self._post(session, body))

        results = [attempt.result for attempt in attempts]
        if results[-1].failure is None:
            return results[-1]
        got_through = [result for result in results if not result.unreachable]
        result = got_through[-1] if got_through else results[-1]
        tries = f", tried {len(results)} times" if len(results) > 1 else ""
        return replace(result, failure=f"{result.failure} ({hide_secrets(self.url)}{tries})")

    async def _post(self, session: aiohttp.ClientSession, body: str) -> _Attempt:
        headers = {"Content-Type": "application/json"}
        if token := _token():
            headers["Authorization"] = f"Bearer {token}"
        try:
            async with session.post(self.url, data=body, headers=headers, allow_redirects=False) as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else "it accepts no connection"
            failure = f"The service cannot be reached: {cause}"
            return _Attempt(Result(None, failure=failure, unreachable=True), may_retry=True)
        except Exception as error:  # its text may quote the URL, or a piece of a reply that echoes it
            failure = f"The service gave no answer: {type(error).__name__}"
            return _Attempt(Result(None, failure=failure), may_retry=True)

        if reply.status < 300:
            return _Attempt(self._read(text))
        failure = f"The service answered {reply.status}: {self._excerpt(text)}"
        if reply.status in (401, 403):
            failure += f". Put its bearer token in ${TOKEN_VARIABLE}"
        turned_away = reply.status in TURNED_AWAY
        asked = reply.headers.get("Retry-After", "")
        return _Attempt(
            Result(None, failure=failure, unreachable=turned_away),
            may_retry=turned_away or reply.status >= 500,
            asked_pause=min(float(asked), LONGEST_PAUSE) if asked.isdecimal() else None,
        )

    def _read(self, text: str) -> Result:
        try:
            result = read_result(json.loads(text))
        except (ValueError, OverflowError, RecursionError) as error:
            problem = error.problem if isinstance(error, BadResult) else "which is not JSON of a finite reward"
            return Result(None, failure=f"The service gave no reward: it answered {self._excerpt(text)}, {problem}")
        credentials = [_token(), *query_values(self.url, only_credentials=True)]  # `?metric=f1` may well name a part
        return replace(result, parts={scrub(name, credentials): value for name, value in result.parts.items()})

    def _excerpt(self, text: str) -> str:
        """The start of a reply. It is scrubbed before it is cut, since a cut could leave half of a secret."""
        scrubbed = scrub(text, [_token(), *query_values(self.url)])
        return repr(scrubbed[:SHOWN_CHARACTERS])


def build(url: str, timeout: float) -> Service:
    """Makes the reward for a URL, after checking that the URL is whole and that something listens there."""
    name = f"--reward {hide_secrets(url)}"
    if has_hidden_secrets(url):
        raise UserError(f"{name} has {MARKER} for the values that a run never saves. Pass --reward again, in full.")
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise UserError(f"{name} is not a URL: its host or its port is malformed.") from None
    if "@" in parts.netloc:
        raise UserError(f"{name} has a user name or a password. Put a bearer token in ${TOKEN_VARIABLE} instead.")
    if not parts.hostname:
        raise UserError(f"{name} names no host.")
    try:
        socket.create_connection((parts.hostname, port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UserError(f"{name} cannot be reached: {error}. Start the service first.") from None
    return Service(url, PAUSES, timeout)


def _token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def _body(sample: Sample) -> str:
    fields = {
        "prompt": sample.rendered_prompt,
        "response": sample.response,
        "label": sample.label,
        "metadata": miles_metadata(sample.metadata),
    }
    if sample.turns:
        fields["turns"] = list(map(with_data_urls, sample.turns))
    if sample.images:
        fields["images"] = sample.images
    return json.dumps(fields, default=lambda value: value.to_data_url() if isinstance(value, Image) else str(value))
