"""Sends the scheduler all requests that are ready together as one message."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import BatchTokenizedGenerateReqInput, TokenizedGenerateReqInput

from lockstep.rollout.patches.images import ImageSender


class Outbox:
    """Holds generation requests until the event loop has no more ready, and sends them as one batch.

    The scheduler prefills whatever has arrived, and a pass over a few tokens costs as much Python as a full one.
    SGLang itself joins only the requests of one call, which then also return together.
    """

    def __init__(self, send: Callable[[Any], None]) -> None:
        self.send = send
        self.images = ImageSender()
        self.held: list[TokenizedGenerateReqInput] = []

    def post(self, message: Any) -> None:
        """Hold a generation request for the next batch. Any other message is sent at once."""
        if not isinstance(message, TokenizedGenerateReqInput | BatchTokenizedGenerateReqInput):
            self.flush()  # an abort must not overtake the requests that it is meant for
            self.send(message)
            return
        if not self.held:
            asyncio.get_running_loop().call_soon(self._flush_when_quiet, 0)
        requests = message.batch if isinstance(message, BatchTokenizedGenerateReqInput) else [message]
        self.held += map(copy.copy, requests)  # SGLang edits a request once it counts as sent

    def flush(self) -> None:
        if self.held:
            requests = self.held
            self.held = []
            for request in requests:
                self.images.pack(request.sampling_params)
            self.send(BatchTokenizedGenerateReqInput(batch=requests))

    def _flush_when_quiet(self, num_seen: int) -> None:
        """Flush after a turn of the event loop that adds nothing. One reply wakes its waiters over several turns."""
        if len(self.held) > num_seen:
            asyncio.get_running_loop().call_soon(self._flush_when_quiet, len(self.held))
        else:
            self.flush()
