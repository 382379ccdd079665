"""The parameters of OpenAI's two requests. Each is honoured, or has a neutral value, or is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from lockstep.rl.config import TINY, ReasoningEffort
from lockstep.rl.endpoint.errors import invalid, unsupported
from lockstep.rl.endpoint.limits import MAX_CHOICES, MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_TOOLS

type Neutral = Mapping[str, tuple[tuple[Any, ...], str]]  # the values that ask for nothing, and why no other works

PLAIN_SAMPLING = "tokens are drawn from the model's own distribution, narrowed only by top_p and top_k."
ONLY_DRAWN = "only the logprobs of the drawn tokens are recorded."
TEXT_ONLY = "the answer is free text."
NEUTRAL: Neutral = {
    "frequency_penalty": ((0,), PLAIN_SAMPLING),
    "presence_penalty": ((0,), PLAIN_SAMPLING),
    "repetition_penalty": ((1,), PLAIN_SAMPLING),
    "min_p": ((0,), PLAIN_SAMPLING),
    "logit_bias": (({},), PLAIN_SAMPLING),
    "ignore_eos": ((False,), "a response ends with the model's stop token."),
    "response_format": (({"type": "text"},), TEXT_ONLY),
    "store": ((False,), "nothing is stored."),
    "service_tier": (("auto", "default"), "there is one tier."),
}
# They describe the client, and ask nothing of the answer.
LABELS = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key"})

Count = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Object(BaseModel):
    """A JSON object in which null stands for a field that is left out."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {key: value for key, value in given.items() if value is not None and key in cls.model_fields}
        unknown = next((key for key, value in given.items() if value is not None and key not in known), None)
        return known if unknown is None else known | {unknown: True}  # each would cost an error of its own


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TemplateOptions(_Object):
    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    preserve_thinking: bool | None = None


class Thinking(_Object):
    type: Literal["enabled", "disabled"]


class Parameters(_Object):
    """What both requests have."""

    NEUTRAL: ClassVar[Neutral] = NEUTRAL

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**30)  # SGLang holds it in 32 bits
    seed: int | None = None
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise invalid("body", "must be a JSON object.")
        for name, (values, reason) in cls.NEUTRAL.items():
            if body.get(name) is not None and body[name] not in values:
                raise unsupported(name, reason)
        try:
            return cls.model_validate(
                {key: value for key, value in body.items() if key not in cls.NEUTRAL and key not in LABELS}
            )
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.100}" for part in error["loc"])[1:]
        if error["type"] == "extra_forbidden":
            raise unsupported(param, "this server has no such parameter.")
        raise invalid(param, f"is not valid. {error['msg'].removeprefix('Value error, ')}.")

    @property
    def with_logprobs(self) -> bool:
        raise NotImplementedError

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("temperature")
    @classmethod
    def _check_temperature(cls, temperature: float) -> float:
        if 0 < temperature < TINY:
            raise ValueError(f"It must be 0 or at least {TINY}")
        return temperature


class ChatParameters(Parameters):
    NEUTRAL = {
        **NEUTRAL,
        "top_logprobs": ((0,), ONLY_DRAWN),
        "modalities": ((["text"],), TEXT_ONLY),
        "functions": (([],), "use tools."),
        "function_call": (("none",), "use tool_choice."),
    }

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning_effort: Literal["none", ReasoningEffort] | None = None

    @property
    def with_logprobs(self) -> bool:
        return self.logprobs


class TextParameters(Parameters):
    NEUTRAL = {
        **NEUTRAL,
        "echo": ((False,), "the prompt is not scored or repeated."),
        "suffix": (("",), "the model only continues text."),
        "best_of": ((1,), "ask for n choices with logprobs."),
    }

    prompt: list[Any] = Field(min_length=1, max_length=MAX_CHOICES)  # each is text or token ids
    logprobs: Literal[0] | None = None

    @classmethod
    def parse(cls, body: Any) -> Self:
        if isinstance(body, dict) and body.get("logprobs"):
            raise unsupported("logprobs", f"above 0 it asks for other tokens', and {ONLY_DRAWN} Pass 0 for those.")
        return super().parse(body)

    @property
    def with_logprobs(self) -> bool:
        return self.logprobs is not None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        is_one = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt

    @field_validator("prompt")
    @classmethod
    def _check_prompts(cls, prompts: list[Any]) -> list[Any]:
        for prompt in prompts:
            are_ids = isinstance(prompt, list) and all(type(token) is int and token >= 0 for token in prompt)
            if not prompt or not (are_ids or isinstance(prompt, str)):
                raise ValueError("Each prompt must be text or a list of token ids, and not empty")
        return prompts
