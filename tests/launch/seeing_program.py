"""A user's program that shows a `lockstep.Policy` images: python seeing_program.py MODEL DEVICE"""

import sys

import PIL.Image
import psutil

import lockstep


def towers():
    found = psutil.Process().children(recursive=True)
    return [process for process in found if "Vision" in process.name()]


def take_step(policy, colour):
    image = PIL.Image.new("RGB", (300, 200), colour)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Which colour?"}]
    prompt = policy.render([{"role": "user", "content": parts}])
    responses = policy.sample(prompt, n=4, seed=0)
    data = [lockstep.Datum(prompt, response.tokens, sampled_logprobs=response.logprobs) for response in responses]
    assert policy.forward_backward(data, lambda logprobs, datum: logprobs.sum()).check.max_difference == 0
    policy.optim_step(lr=0.0)
    return responses[0].logprobs


def main(model, device):
    settings = {"model": model, "device": device, "max_prompt_tokens": 200, "max_new_tokens": 8}
    with lockstep.Policy(**settings) as policy:
        policy.sample(policy.render("Text needs no tower."))
        assert not towers()
        red = take_step(policy, "red")
        (tower,) = towers()
        tower.kill()
        blue = take_step(policy, "blue")
        assert blue != red
    with lockstep.Policy(**settings, images=True) as policy:
        assert towers()
        assert (take_step(policy, "blue"), take_step(policy, "red")) == (blue, red)


if __name__ == "__main__":
    main(*sys.argv[1:])
