"""Environments for the tests of episodes. Reward workers import this file, so it imports nothing heavy."""

import asyncio

from lockstep import Environment


class Counting(Environment):
    """Answers until the third turn, in both roles, and some episodes slowly."""

    count = 0

    async def step(self, sample):
        self.count += 1
        await asyncio.sleep(sample.seed % 3 / 50)
        return [f"turn {self.count}", [{"role": "tool", "content": "<|im_end|>"}], None][self.count - 1]

    def reward(self, sample):
        return {"count": self.count, "odd": sum(token % 2 for token in sample.response_tokens)}


class Chatty(Counting):
    def step(self, sample):
        self.count += 1
        return "go" if self.count < 5 else None


class Flaky(Counting):
    def step(self, sample):
        return None if sample.seed % 3 else 7
