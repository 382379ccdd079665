"""Ends a request at a stop string, in the scheduler, so that it frees its slot and caches its prefix as any other.

SGLang's own matching decodes a window of as many tokens as the string encodes to, which misses a string that the model
spells in smaller pieces. It also overlooks a string in the step that reaches the length limit.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_MATCHED_STR, Req

from lockstep.rl.chat.stop_strings import StopMatcher
from lockstep.rl.chat.tokenizer import Codec
from lockstep.rl.protocols import Request


def custom_params(request: Request) -> dict[str, Any]:
    """The value of SGLang's `custom_params` that brings a request's stop strings to the scheduler."""
    if not request.params.stop:
        return {}
    return {"stop": list(request.params.stop), "num_response_tokens": request.num_response_tokens}


class StopStrings:
    """A scheduler's hook. It loads the tokenizer only when a request has stop strings."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def update_finish_state(self, update: Callable[[Req, int], None], request: Req, new_accepted_len: int = 1) -> None:
        if request.sampling_params.custom_params and not request.finished() and not request.to_finish:
            self._match(request, new_accepted_len)
        update(request, new_accepted_len)

    def _match(self, request: Req, num_new_tokens: int) -> None:
        """Look at each token once: a retracted request keeps those that it has drawn."""
        params = request.sampling_params.custom_params  # the request's own copy
        if "matcher" not in params:
            response_start = len(request.origin_input_ids) - params["num_response_tokens"]
            earlier = request.origin_input_ids[response_start:]
            params["matcher"] = StopMatcher(params["stop"], self._codec.decode, earlier)
        num_drawn = len(request.output_ids)
        for index in range(num_drawn - num_new_tokens, min(num_drawn, request.sampling_params.max_new_tokens)):
            if found := params["matcher"].add(request.output_ids[index]):
                request.finished_reason = FINISH_MATCHED_STR(found)
                request.finished_len = index + 1
                return

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._folder)
