"""`lockstep serve`: a sampler behind an OpenAI-compatible API, with no trainer."""

import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.launch.cluster.connect import check_own_gpus
from lockstep.launch.memory.planner import Workload
from lockstep.launch.settings.flags import ServeOptions
from lockstep.launch.settings.resolve import settings_of_adapter
from lockstep.launch.start import open_policy, running_workers
from lockstep.rl.chat.checks import check_settings
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import PolicyConfig
from lockstep.rl.endpoint.app import create_app
from lockstep.rl.endpoint.errors import ApiError
from lockstep.rl.endpoint.limits import IMAGE_REQUEST_BYTES, TEXT_REQUEST_BYTES, Limits
from lockstep.rl.endpoint.sampling import SamplingBackend, behind_key
from lockstep.rl.endpoint.server import listen, serve_in_background
from lockstep.rl.errors import EncodingFailed, RunError, UserError
from lockstep.rl.layouts import split_of
from lockstep.rl.memory.usage import freeze_garbage_collector
from lockstep.rl.policy import Policy
from lockstep.rl.protocols import Completion, OnTokens, Request
from lockstep.rl.task.model import PolicyModel, longest_prompt, open_model_and_chat

if TYPE_CHECKING:
    from lockstep.launch.cluster.reservation import Reservation

log = logging.getLogger(__name__)

KEY_VARIABLE = "LOCKSTEP_API_KEY"
USUAL_LENGTH = 4096  # the tokens for each request of a full batch that memory must have. Longer ones take turns.
ADAPTER_FOLDERS = re.compile(r"/(adapter|best|checkpoint|checkpoints/step-\d+)$")  # of a run, or of `Policy.save`


@dataclass(frozen=True)
class Server:
    base_url: str
    policy: Policy
    backend: SamplingBackend
    failure: Future[None]  # gets the error after which the sampler cannot go on


def run_server(config: PolicyConfig, options: ServeOptions) -> None:
    """Serve until a signal or a failure."""
    with running_server(config, options, _take_key()) as server:
        server.failure.result()


@contextmanager
def running_server(config: PolicyConfig, options: ServeOptions, key: str | None) -> Iterator[Server]:
    _check_options(options)
    with listen(options.host, options.port, has_key=key is not None) as listener:
        check_own_gpus(config)
        config = replace(config, split=_trained_split(config))
        model, chat = open_model_and_chat(config, is_trained=False)
        geometry = model.checkpoint.geometry
        check_settings(chat)
        config = replace(config, max_new_tokens=min(config.max_new_tokens, geometry.max_positions - 1))
        context = longest_prompt(config, model.checkpoint, chat) + config.max_new_tokens
        why_blind = _why_blind(model, chat)
        name = options.name or _default_name(config)
        workload = Workload(context, usual_length=USUAL_LENGTH)
        with (
            running_workers(config, model, workload, with_trainer=False) as workers,
            open_policy(workers, model, config) as policy,
        ):
            policy.reset()
            sampler = _WatchedSampler(policy, workers.reservation)
            backend = SamplingBackend(name, chat, sampler.sample, config, context, geometry.vocab_size, why_blind)
            limits = Limits(TEXT_REQUEST_BYTES if why_blind else IMAGE_REQUEST_BYTES, options.max_open_requests)
            app = create_app(behind_key(backend, key), limits)
            freeze_garbage_collector()
            with serve_in_background(app, policy.background, listener) as base_url:
                access = "any key" if key is None else f"the key in {KEY_VARIABLE}"
                log.info("Serving %s at %s with %s, for up to %d tokens a request.", name, base_url, access, context)
                yield Server(base_url, policy, backend, sampler.failure)


class _WatchedSampler:
    """A server makes progress with each response, and ends when the sampler cannot be replaced."""

    def __init__(self, policy: Policy, reservation: "Reservation") -> None:
        self.failure = Future[None]()
        self._policy = policy
        self._reservation = reservation

    async def sample(self, request: Request, on_tokens: OnTokens | None) -> Completion:
        try:
            async with self._policy.serving() as sampler:
                completion = await sampler.sample(request, on_tokens)
        except EncodingFailed as error:
            log.error("An image was not encoded: %s", error)
            raise ApiError(500, "The vision tower failed on an image. The server's log says why.") from None
        except RunError as error:
            if not self.failure.done():
                self.failure.set_exception(error)
            raise ApiError(503, "The sampler has failed, and the server is stopping.") from None
        self._reservation.num_lost = 0
        return completion


def _why_blind(model: PolicyModel, chat: ChatFormat) -> str | None:
    try:
        model.towers()
    except UserError as error:
        return str(error)
    return chat.images.why_blind()


def _take_key() -> str | None:
    """Remove the key from the environment, so that no worker inherits it."""
    key = os.environ.pop(KEY_VARIABLE, "")
    if not re.fullmatch("[!-~]*", key):
        raise UserError(f"{KEY_VARIABLE} must be printable ASCII without spaces, since clients send it in a header.")
    return key or None


def _check_options(options: ServeOptions) -> None:
    if not 0 <= options.port < 2**16:
        raise UserError(f"--port must be between 0 and 65535, not {options.port}.")
    if options.max_open_requests < 1:
        raise UserError(f"--max-open-requests must be at least 1, not {options.max_open_requests}.")


def _trained_split(config: PolicyConfig) -> int | None:
    """Return --split, or else that of the run which --adapter lies in. It decides the last bits of the logprobs."""
    trained = settings_of_adapter(Path(config.adapter)) if config.adapter and not config.split else None
    return split_of(config, split_of(trained), with_trainer=False) if trained else config.split


def _default_name(config: PolicyConfig) -> str:
    if config.adapter:
        return Path(ADAPTER_FOLDERS.sub("", os.path.normpath(config.adapter))).name
    assert config.model is not None
    return Path(config.model).resolve().name if Path(config.model).is_absolute() else config.model
