"""From an episode's tree of turns to one sample. Each reply is trained in the first branch that has it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.endpoint.answers import ends_in_thinking
from lockstep.rl.samples import Branch, Sample, Trace
from lockstep.rl.sampling.agent.matching import without_ids
from lockstep.rl.sampling.agent.turns import Turn


def longest(turns: Sequence[Turn]) -> Turn:
    """Return the turn that ends the conversation with the most messages."""
    return max(turns, key=lambda turn: (len(turn.history()), -turn.choice, turn.seed))


def latest(turns: Sequence[Turn]) -> Turn:
    """Return the turn that the agent got last. Of several that were drawn side by side, it is the longest."""
    last_start = max(turn.draw.asked_at for turn in turns)
    return longest([turn for turn in turns if (turn.draw.delivered_at or 0) > last_start])


def as_sample(blank: Sample, turns: Sequence[Turn], main: Turn, chat: ChatFormat) -> Sample:
    """Return the sample whose own tokens lead to `main`. Every other line of these turns is one of its branches."""
    parents = {turn.parent for turn in turns}
    leaves = [turn for turn in turns if turn not in parents and turn is not main]
    leaves.sort(key=lambda turn: (len(turn.history()), turn.choice, turn.seed))
    owners: dict[Turn, int] = {}  # the number of the branch that trains each turn
    branches = []
    for number, leaf in enumerate([main, *leaves]):
        path = leaf.path()
        shared = [turn for turn in path if turn in owners]
        own = path[len(shared) :]
        branches.append(_branch(own, owners[shared[-1]] if shared else None, len(shared)))
        owners |= dict.fromkeys(own, number)

    assert main.reply is not None
    first = branches[0]
    opening = main.path()[0].messages
    shown = [*first.turns, *(message for branch in branches[1:] for message in branch.turns)]
    added = [image for image in dict.fromkeys(chat.place_images(shown)) if image not in blank.placed_images]
    return replace(
        blank,
        placed_images=(*blank.placed_images, *added),
        rendered_prompt=chat.decode_context(first.prompt_tokens),
        response=main.reply.prefill + chat.decode(main.completion.tokens.tolist()),
        prompt_tokens=first.prompt_tokens,
        response_tokens=first.response_tokens,
        logprobs=first.logprobs,
        turns=first.turns[len(opening) :],
        loss_mask=first.loss_mask,
        trace=Trace(opening, tuple(branches[1:]), len(turns), starts_in_thinking=ends_in_thinking(chat, main.context)),
    )


def num_prefilled_again(turn: Turn) -> int:
    """Count the tokens that the sampler read for this turn although it had read or drawn them before."""
    num_earlier = len(turn.parent.tokens()) if turn.parent else 0
    return turn.completion.num_prefilled_again(num_earlier, num_earlier + len(turn.context))


def _branch(own: Sequence[Turn], parent: int | None, num_shared_turns: int) -> Branch:
    first = own[0]
    prompt = np.concatenate([first.parent.tokens(), first.context]) if first.parent else first.context
    tokens: list[int] = []
    logprobs: list[float] = []
    mask: list[int] = []
    for turn in own:
        context = [] if turn is first else turn.context.tolist()
        tokens += context + turn.completion.tokens.tolist()
        logprobs += [0.0] * len(context) + turn.completion.logprobs.tolist()
        mask += [0] * len(context) + [1] * len(turn.completion.tokens)
    messages = [without_ids(message) for turn in own if turn.reply for message in (*turn.messages, turn.reply.message)]
    return Branch(
        parent=parent,
        num_shared_turns=num_shared_turns,
        turns=tuple(messages),
        prompt_tokens=tuple(prompt.tolist()),
        response_tokens=tuple(tokens),
        logprobs=tuple(logprobs),
        loss_mask=tuple(mask),
    )
