"""`lockstep.Policy` with images: on the fake engines with the real tower, and once on Ray."""

import os
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import lockstep
from lockstep import UserError
from tests.fakes import fake_workers
from tests.launch.isolated import Isolated
from tests.models import VOCAB
from tests.seeing import random_pixels


@pytest.fixture
def policy(models, monkeypatch):
    monkeypatch.setattr("lockstep.launch.policy.running_workers", fake_workers)
    with lockstep.Policy(model=models("vision"), device="cpu", max_new_tokens=5, max_image_pixels=128 * 128) as policy:
        yield policy


def render(policy, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return policy.render([{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}])


def picture(seed=0):
    return PIL.Image.fromarray(random_pixels(200, 200, seed))


def test_the_ids_of_render_bring_their_images_to_every_call(policy, tmp_path):
    path = tmp_path / "frame.png"
    picture().save(path)
    prompt = render(policy, path, picture(1))
    picture(2).save(path)  # the policy has kept the first
    assert prompt == render(policy, picture(), picture(1)) != render(policy, path, picture(1))
    assert sum(token >= VOCAB for token in prompt) == 2 * 16

    responses = policy.sample(np.array(prompt), n=3)
    data = [lockstep.Datum(prompt, response.tokens, sampled_logprobs=response.logprobs) for response in responses]
    assert [logprobs.tolist() for logprobs in policy.logprobs(data)] == [response.logprobs for response in responses]
    assert policy.forward_backward(data, lambda logprobs, datum: logprobs.sum()).check.max_difference == 0
    workers = policy._workers
    assert [image.embeddings.shape for image in workers.sampler.requests[0].images] == [(16, 128)] * 2
    assert len(workers.encoder.encoded) == 2


def test_ids_that_are_no_whole_image_of_this_policy_are_refused(policy):
    prompt = render(policy, picture())
    first = next(index for index, token in enumerate(prompt) if token >= VOCAB)
    with pytest.raises(UserError, match="cut short"):
        policy.sample(prompt[first + 1 :])
    with pytest.raises(UserError, match="unknown image"):
        policy.logprobs([lockstep.Datum([prompt[first] + 1], [1])])
    with pytest.raises(UserError, match="Set `mask` to false"):
        policy.logprobs([lockstep.Datum([1], prompt)])
    with pytest.raises(UserError, match=f"has the token {VOCAB}"):
        policy.sample([*prompt, VOCAB])
    with pytest.raises(UserError, match="Give `render` messages with images"):
        lockstep.Datum(prompt, [1], images=[picture()])


@pytest.mark.slow
def test_on_ray_the_tower_starts_at_the_first_image_and_a_replacement_gives_the_same_bits(models, device, tmp_path):
    program = [sys.executable, Path(__file__).with_name("seeing_program.py"), models("vision", "fp8"), device.type]
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if device.type == "cuda" else ""
    with Isolated(program, tmp_path, CUDA_VISIBLE_DEVICES=gpu) as run:
        output = run.finish()
    assert "The vision tower died" in output
    assert output.count("the vision tower adds") == 1
