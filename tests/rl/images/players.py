"""Rewards, an environment and an agent that look at images. They run in workers."""

import numpy as np
import PIL.Image

from lockstep import Environment
from tests.rl.images.support import data_url, noise, text, url_part, user
from tests.rl.loop.agents import ask


def corner(image):
    assert isinstance(image, PIL.Image.Image)
    return int(np.array(image)[0, 0, 0])


def ours(sample):
    assert max(sample.prompt_tokens + sample.response_tokens) < 320
    corners = sum(corner(image.to_pil()) for image in sample.images)
    return {"reward": sum(sample.response_tokens) % 2, "corners": corners}


def for_trl(prompts, completions, images, **columns):
    assert all(prompt[0]["content"][0]["image"] is own[0] for prompt, own in zip(prompts, images, strict=True))
    return [corner(own[0]) for own in images]


def for_verl(data_source, solution_str, ground_truth, extra_info):
    return len(solution_str) > 0


async def for_miles(args, sample):
    return corner(sample.multimodal_inputs["images"][0])


class Camera(Environment):
    def step(self, sample):
        assert max(sample.prompt_tokens + sample.response_tokens) < 320
        shots = [noise(7), ["Now: ", noise(8, 96)], [user(url_part(data_url(noise(9))))], None]
        return shots[len(sample.turns) // 2]


def agent(task):
    """Goes on from a reply with another image, and then asks the same of other pixels."""
    start = [*task.messages, ask(task, task.messages)]
    replies = [ask(task, [*start, user(url_part(data_url(noise(seed))), text("And?"))]) for seed in (7, 8)]
    return len(str(replies))
