"""From prompts to samples."""

from collections.abc import Sequence

from rl.chat import ChatFormat
from rl.errors import SyncError
from rl.samples import Prompt, Request, Sample, Sampling
from rl.seeds import derive_seed
from rl.workers import Sampler


def requests_for(prompts: Sequence[Prompt], group_size: int, stream: Sequence[int | str]) -> list[Request]:
    """Group after group. Each sample's seed comes from `stream`, its prompt's place and its own index."""
    return [
        Request(prompt.tokens, derive_seed(*stream, place, index))
        for place, prompt in enumerate(prompts)
        for index in range(group_size)
    ]


def collect(
    sampler: Sampler,
    chat: ChatFormat,
    prompts: Sequence[Prompt],
    group_size: int,
    sampling: Sampling,
    stream: Sequence[int | str],
    version: int,
) -> list[Sample]:
    requests, samples = requests_for(prompts, group_size, stream), []
    for place, (request, completion) in enumerate(zip(requests, sampler.generate(requests, sampling), strict=True)):
        if completion.weight_version != version:
            raise SyncError(f"A sample came from adapter version {completion.weight_version}, not {version}.")
        prompt = prompts[place // group_size]
        samples.append(
            Sample(
                prompt=prompt.row.prompt,
                rendered_prompt=prompt.rendered,
                response=chat.decode(completion.tokens),
                label=prompt.row.label,
                metadata=prompt.row.metadata,
                truncated=completion.tokens[-1] not in sampling.stop_tokens,
                prompt_tokens=prompt.tokens,
                response_tokens=completion.tokens,
                logprobs=completion.logprobs,
                weight_version=completion.weight_version,
                seed=request.seed,
                source=prompt.row.source,
            )
        )
    return samples
