"""GRPO as a loop of one's own. After `lockstep train`, run: python examples/grpo_loop.py runs/demo/demo/model"""

import asyncio
import random
import statistics
import sys

import lockstep


async def sample_group(policy: lockstep.Policy, digits: str) -> tuple[list[lockstep.Datum], float]:
    """Ask for the digits in order, eight times. Return the data to train on, and the mean reward."""
    prompt = policy.render(digits)
    responses = await policy.sample_async(prompt, n=8)
    rewards = [float(response.text == "".join(sorted(digits))) for response in responses]
    mean = statistics.mean(rewards)
    data = []
    for response, reward in zip(responses, rewards, strict=True):
        advantage = (reward - mean) / (statistics.stdev(rewards) + 1e-6) / len(response.tokens)
        data.append(lockstep.Datum(prompt, response.tokens, sampled_logprobs=response.logprobs, advantages=advantage))
    return data, mean


async def train(policy: lockstep.Policy, num_steps: int) -> None:
    generator = random.Random(0)
    for step in range(1, num_steps + 1):
        numbers = [f"{generator.randrange(10_000):04}" for _ in range(16)]
        groups = await asyncio.gather(*(sample_group(policy, number) for number in numbers))
        data = [datum for group, _ in groups for datum in group]
        policy.forward_backward(data, lambda logprobs, datum: -(logprobs * datum.advantages).sum() / 128)
        policy.optim_step(lr=2e-3)
        print(f"step {step}  reward {statistics.mean(mean for _, mean in groups):.3f}")


if __name__ == "__main__":
    with lockstep.Policy(model=sys.argv[1], lora={"rank": 8, "alpha": 8}, max_new_tokens=6) as policy:
        asyncio.run(train(policy, num_steps=60))
        policy.save("runs/grpo-loop")
