"""An evaluation's prompts. Every row counts, since a score over the rows that happen to fit is not the file's."""

from collections.abc import Mapping, Sequence

from lockstep.rl.data.prompts import Measured, PromptSet
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Prompt


def held_out_prompts(sets: Mapping[str, PromptSet], max_positions: int, max_new_tokens: int) -> dict[str, list[Prompt]]:
    """Return all the prompts of each set, or refuse with the limit that would do for all the sets."""
    prompts: dict[str, list[Prompt]] = {name: [] for name in sets}
    too_long = []
    for name, prompt_set in sets.items():
        for row in prompt_set.rows:
            measured = prompt_set.measure(row, max_positions)
            if measured.prompt and measured.num_text_tokens <= prompt_set.max_tokens:
                prompts[name].append(measured.prompt)
            else:
                too_long.append(measured)
    if too_long:
        num_rows = sum(len(prompt_set.rows) for prompt_set in sets.values())
        limit = min(prompt_set.max_tokens for prompt_set in sets.values())
        problem = (
            f"{len(too_long):,} of {num_rows:,} evaluation prompts have over {limit} tokens, and every row counts."
        )
        raise UserError(f"{problem} {_way_out(too_long, max_positions, max_new_tokens)}")
    return prompts


def _way_out(too_long: Sequence[Measured], max_positions: int, max_new_tokens: int) -> str:
    longest = max(too_long, key=lambda measured: measured.num_text_tokens)
    needed = longest.num_text_tokens
    found = f"The longest, {longest.row.source}, has {'' if longest.prompt else 'about '}{needed}"
    if needed >= max_positions:
        return f"{found}, which the model's {max_positions} positions do not allow. Shorten or remove such rows."
    if needed + max_new_tokens > max_positions:
        return (
            f"{found}, and the model has {max_positions} positions. "
            f"Pass --max-prompt-tokens {needed} --max-new-tokens {max_positions - needed}, or remove such rows."
        )
    return f"{found}. Pass --max-prompt-tokens {needed}."
