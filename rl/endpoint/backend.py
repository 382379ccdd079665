"""What the API asks of whatever draws its tokens, and the record that passes between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.tool_calls import CallStyle
from lockstep.rl.endpoint.errors import ApiError, ContextLengthExceeded
from lockstep.rl.images.placed import PlacedImage
from lockstep.rl.protocols import Completion, OnTokens, Request
from lockstep.rl.samples import Tokens

type Message = dict[str, Any]  # in the form of `messages.normalized`

SLICE_LENGTH = 65536  # characters


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request, parsed and checked. None stands for a parameter that the client left out."""

    chat: ChatFormat  # the backend's, with this call's thinking mode and tools
    model: str | None = None
    messages: tuple[Message, ...] = ()  # of a chat, without the backend's system prompt
    prompts: tuple[str | Tokens, ...] = ()  # of /v1/completions, which no template touches
    prefill: str = ""  # the opening of a tool call that the client demands. It ends the prompt.
    n: int = 1  # choices for each prompt
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    call_style: CallStyle | None = None  # how the model writes its calls, if it has tools
    max_tool_calls: int | None = None  # the most that an answer passes on

    @property
    def num_choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    @property
    def images(self) -> tuple[PlacedImage, ...]:
        return self.chat.place_images(self.messages)

    def stop_beside(self, own: Sequence[str]) -> tuple[str, ...]:
        """Return the backend's own stop strings, and then the client's."""
        return tuple(dict.fromkeys([*own, *(self.stop or ())]))

    def render(self, context: int | None = None) -> list[Tokens]:
        """Return each prompt's tokens. Text that is far too long for `context` is refused before all of it is read."""
        if not self.messages:
            return [self._encode(prompt, context) if isinstance(prompt, str) else prompt for prompt in self.prompts]
        tokens = self._encode(self.chat.render_quoted(self.messages), context)
        return [tokens + self.chat.encode(self.prefill) if self.prefill else tokens]

    def _encode(self, text: str, context: int | None) -> Tokens:
        if context is not None and len(text) > SLICE_LENGTH:
            plain = self.chat.unquote(text)
            count = 0
            for start in range(0, len(plain), SLICE_LENGTH):
                count += len(self.chat.codec.encode(plain[start : start + SLICE_LENGTH]))
                if count > 2 * context:  # a slice's ends may cut a token in two
                    raise ContextLengthExceeded(context + 1, 1, context)
        return self.chat.encode(text)


class Choice(Protocol):
    """One response that is to be drawn."""

    @property
    def request(self) -> Request: ...

    async def draw(self, on_tokens: OnTokens | None) -> Completion:
        """Draw it, as `Sampler.sample` does. This is cancelled if the client goes away, perhaps before it starts."""


class Backend(Protocol):
    @property
    def chat(self) -> ChatFormat: ...

    @property
    def models(self) -> Sequence[str]:
        """The names that a request may ask for. The first is the default."""

    @property
    def accepts_any_model(self) -> bool:
        """Whether a request may also name a model that is not among them."""

    async def start(self, call: Call) -> Sequence[Choice]:
        """Return `call.n` choices for each prompt in turn, or raise an `ApiError`. They may never be drawn."""

    def note_refusal(self, error: ApiError) -> None:
        """Hear of an error that a client with this backend's key got in place of an answer."""


# From a request's bearer key, or None if it has none, to what answers it. None refuses the key.
type FindBackend = Callable[[str | None], Backend | None]
