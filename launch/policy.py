"""`lockstep.Policy`: a policy that starts its own engines, for a training loop of one's own."""

import asyncio
import math
import operator
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from lockstep.launch.cluster.connect import check_own_gpus
from lockstep.launch.console import log_to_stdout
from lockstep.launch.memory.planner import Workload
from lockstep.launch.settings.resolve import settings_from
from lockstep.launch.start import running_workers
from lockstep.rl import policy
from lockstep.rl.chat.checks import check_settings
from lockstep.rl.chat.stop_strings import check_stop_strings
from lockstep.rl.chat.tool_calls import Schemas
from lockstep.rl.config import TINY, to_table
from lockstep.rl.datum import Datum, token_array
from lockstep.rl.errors import UserError
from lockstep.rl.formats.saved_policy import read_policy, write_policy
from lockstep.rl.images import spool
from lockstep.rl.images.placed import PlacedImage
from lockstep.rl.interrupts import uninterrupted
from lockstep.rl.protocols import Completion, FinishReason, OptimStats, Request, SamplingParams
from lockstep.rl.samples import Messages
from lockstep.rl.seeds import derive_seed
from lockstep.rl.task.model import longest_prompt, open_model_and_chat
from lockstep.rl.vision.layout import check_same, find_spans, largest_text_token
from lockstep.rl.vision.records import FIRST_IMAGE_TOKEN, ImageKey


@dataclass(frozen=True)
class Response:
    tokens: list[int]  # with the stop token, if one was drawn
    logprobs: list[float]  # the fp32 values recorded as each token was drawn
    text: str  # without the stop token, but with all of the token that completes a stop string
    truncated: bool  # it reached `max_new_tokens` without a stop token or a stop string
    weight_version: int
    finish_reason: FinishReason


class SampleOptions(TypedDict, total=False):
    n: int  # how many responses; 1 by default
    max_new_tokens: int  # by default the policy's
    temperature: float  # by default the policy's; 0 is greedy
    top_p: float
    top_k: int
    stop_tokens: Sequence[int]  # by default those that end the model's turn
    stop: str | Sequence[str]  # strings that end a response too; by default the policy's
    seed: int  # by default each call has its own, derived from the policy's


# For each option: what converts its value, which values are allowed, and those in words.
OPTION_RULES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], bool], str]] = {
    "n": (operator.index, lambda n: n >= 1, "a whole number of at least 1"),
    "max_new_tokens": (operator.index, lambda n: n >= 1, "a whole number of at least 1"),
    "temperature": (float, lambda t: t == 0 or TINY <= t < math.inf, f"0 or at least {TINY}"),
    "top_p": (float, lambda p: 0 < p <= 1, "above 0 and at most 1"),
    "top_k": (operator.index, lambda k: k >= 0, "a whole number of at least 0"),
    "stop_tokens": (lambda ids: tuple(map(operator.index, ids)), lambda ids: True, "a list of token ids"),
    "stop": (
        lambda stop: (stop,) if isinstance(stop, str) else tuple(stop),
        lambda stop: all(isinstance(string, str) for string in stop),
        "a string or a list of strings",
    ),
    "seed": (operator.index, lambda seed: True, "a whole number"),
}


class Policy(policy.Policy):
    """A model and its LoRA adapter on a Megatron trainer and an SGLang sampler.

    The keywords are those settings of `lockstep train` that concern the model, the adapter, the teacher, the chat
    template, the lengths and the cluster. The engines run until `close`, or until the end of a `with` block.
    """

    def __init__(self, recipe: str | Path | None = None, /, **settings: Any) -> None:
        log_to_stdout()
        config = settings_from("policy", None if recipe is None else str(recipe), settings)
        check_own_gpus(config)
        model, self._chat = open_model_and_chat(config, is_trained=True)
        check_settings(self._chat)
        teacher_revision = model.teacher.revision if model.teacher else None
        self._settings = to_table(
            replace(config, revision=model.checkpoint.revision, teacher_revision=teacher_revision)
        )
        self._context = longest_prompt(config, model.checkpoint, self._chat) + config.max_new_tokens
        self._groups = count()
        self._num_unseeded_calls = 0  # under the present version
        self._rendered_images: dict[int, PlacedImage] = {}  # by their token

        with ExitStack() as resources:
            self._workers = resources.enter_context(running_workers(config, model, Workload(self._context)))
            super().__init__(
                model,
                self._workers.trainer,
                self._workers.sampler,
                config,
                speculates=config.rollout.speculate > 0,
                takes_turns=self._workers.takes_turns,
                encoder=self._workers.encoder,
            )
            resources.callback(super().close)
            self.reset()
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._resources.__exit__(*exception)

    def close(self) -> None:
        """Stop the engines. What has not been saved is lost."""
        self._resources.close()

    def render(self, prompt: str | Messages, tools: Schemas | None = None) -> list[int]:
        """Return the token ids of a user's text, or of a list of messages, in the model's chat template.

        An image becomes a run of ids above the vocabulary. They stand for its pixels, in this policy's other calls.
        """
        if not isinstance(prompt, str) and not _is_conversation(prompt):
            raise UserError(f"render takes text, or messages that each have a role and content, not {prompt!r:.100}.")
        tokens, images = self._chat.encode_with_images(prompt, tools)
        for image in images:
            self._keep(image)
        return list(tokens)

    def sample(self, prompt: ArrayLike, **options: Unpack[SampleOptions]) -> list[Response]:
        """Draw `n` responses to a prompt's token ids. They depend only on the adapter, the prompt and the options."""
        return self.background.run(self._prepare_sampling(prompt, options))

    async def sample_async(self, prompt: ArrayLike, **options: Unpack[SampleOptions]) -> list[Response]:
        """Do what `sample` does, in any event loop. Calls that are awaited together are decoded together."""
        return await asyncio.wrap_future(self.background.submit(self._prepare_sampling(prompt, options)))

    def optim_step(self, lr: float, *, sync: bool = True) -> OptimStats:
        with uninterrupted():  # Ctrl-C between the step and the sync would leave the engines on different adapters
            return super().optim_step(lr, sync=sync)

    def sync(self) -> None:
        super().sync()
        self._num_unseeded_calls = 0
        self._workers.reservation.num_lost = 0

    def save(self, folder: str | Path) -> None:
        """Write the adapter to `folder/adapter` in PEFT's format, and all that `load` needs to `folder/checkpoint`."""
        state = self.export_state()
        folder = Path(folder).expanduser()
        write_policy(folder, self.model.checkpoint, self.model.adapter, state, self.weight_version, self._settings)

    def load(self, folder: str | Path) -> None:
        """Take the adapter and the optimizer from `save`, a run or a checkpoint. This also replaces a lost trainer."""
        self._require_open()
        saved = read_policy(Path(folder).expanduser(), self.model.checkpoint, self.model.adapter)
        assert self._workers.trainer is not None
        with self.trainers_turn():
            self._workers.trainer.replace_if_lost()
        with uninterrupted():
            self.load_state(saved.trainer, saved.position.step)
        self._num_unseeded_calls = 0

    def _keep(self, placed: PlacedImage) -> None:
        """Keep a copy of a rendered image on disk, since its tokens may be used after its file has changed."""
        if known := self._rendered_images.get(placed.token):
            check_same(known, placed)
            return
        image = placed.image
        kept = replace(image, encoded=spool.keep(image.digest, image.to_bytes()))
        self._rendered_images[placed.token] = PlacedImage.of(kept, self._chat.images.sight)

    def _images_in(self, tokens: np.ndarray) -> list[PlacedImage]:
        ids = np.unique(tokens[tokens >= FIRST_IMAGE_TOKEN]).tolist()
        return [self._rendered_images[id_] for id_ in ids if id_ in self._rendered_images]

    def _images_of(self, datum: Datum) -> Sequence[ImageKey]:
        return [*datum.images, *self._images_in(datum.all_tokens)]

    def _prepare_sampling(self, prompt: ArrayLike, options: SampleOptions) -> Coroutine[Any, Any, list[Response]]:
        """Check the options and fix the seeds and the adapter, on the caller's thread."""
        self._require_open()
        chosen = _read_options(options)
        tokens = token_array("A prompt", prompt)
        params = SamplingParams(
            max_new_tokens=chosen.get("max_new_tokens", self._config.max_new_tokens),
            temperature=chosen.get("temperature", self._config.temperature),
            stop_tokens=chosen.get("stop_tokens", self._chat.stop_tokens),
            top_p=chosen.get("top_p", 1.0),
            top_k=chosen.get("top_k", 0),
            stop=chosen.get("stop", self._config.stop),
        )
        check_stop_strings(params.stop)
        vocab_size = self.model.checkpoint.geometry.vocab_size
        if (largest := largest_text_token(tokens)) >= vocab_size:
            raise UserError(f"The prompt has the token {largest}, and the model has only {vocab_size}.")
        images = [span.image for span in find_spans(tokens, self._images_in(tokens))]
        if len(tokens) + params.max_new_tokens > self._context:
            raise UserError(
                f"A prompt of {len(tokens)} tokens and {params.max_new_tokens} new ones exceed the sampler's "
                f"{self._context}. Open the Policy with a larger max_prompt_tokens or max_new_tokens."
            )

        seed = chosen.get("seed")
        if seed is None:
            seed = derive_seed(self._config.seed, "sample", self.weight_version, self._num_unseeded_calls)
            self._num_unseeded_calls += 1
        group = next(self._groups)
        seeds = [derive_seed(seed, index) for index in range(chosen.get("n", 1))]
        requests = [Request(tokens, params, own_seed, group, images=images) for own_seed in seeds]
        return self._sample_all(self.serving(), requests)

    async def _sample_all(self, serving: policy.Serving, requests: Sequence[Request]) -> list[Response]:
        async with serving as sampler:
            completions = await asyncio.gather(*map(sampler.sample, requests))
        return [self._response(completion) for completion in completions]

    def _response(self, completion: Completion) -> Response:
        tokens = completion.tokens.tolist()
        reason = completion.finish_reason
        return Response(
            tokens=tokens,
            logprobs=completion.logprobs.tolist(),
            text=self._chat.codec.decode(tokens[:-1] if reason == "stop_token" else tokens),
            truncated=reason == "length",
            weight_version=completion.weight_version,
            finish_reason=reason,
        )


def _is_conversation(messages: Any) -> bool:
    if not isinstance(messages, list | tuple) or not messages:
        return False
    return all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages)


def _read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options of `sample`, and turn their values into Python's own numbers. None stands for the default."""
    chosen = {}
    for name, value in options.items():
        if name not in OPTION_RULES:
            raise UserError(f"sample has no option {name}. It has {', '.join(OPTION_RULES)}.")
        if value is None:
            continue
        convert, is_allowed, wanted = OPTION_RULES[name]
        try:
            chosen[name] = convert(value)
        except (TypeError, ValueError):
            raise UserError(f"{name} must be {wanted}, not {value!r}.") from None
        if not is_allowed(chosen[name]):
            raise UserError(f"{name} must be {wanted}, not {value!r}.")
    return chosen
