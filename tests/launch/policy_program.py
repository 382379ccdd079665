"""A user's program over `lockstep.Policy`: python policy_program.py DEMO_RUN EXAMPLE

It writes what it sees to seen.json, which test_end_to_end.py judges.
"""

import asyncio
import json
import runpy
import sys
from pathlib import Path

import lockstep

LR = 2e-3


def policy_gradient(logprobs, datum):
    return -(logprobs * datum.advantages).sum()


def draw_data(policy, digits="3142", **options):
    """Ask for the digits in order. A right answer has the advantage 1, and a wrong one -1."""
    prompt = policy.render(digits)
    data = []
    for response in policy.sample(prompt, n=8, max_new_tokens=6, **options):
        advantage = 1.0 if response.text == "".join(sorted(digits)) else -1.0
        data.append(lockstep.Datum(prompt, response.tokens, sampled_logprobs=response.logprobs, advantages=advantage))
    return data


def take_step(policy):
    policy.forward_backward(draw_data(policy), policy_gradient)
    policy.optim_step(lr=LR)


def state_of(policy):
    """The version, and checksums of the adapter and of Adam's moments."""
    state = policy.export_state()
    checksums = [tensors.checksum() for tensors in (state.masters, *state.moments)]
    return [policy.weight_version, state.num_updates, *checksums]


def loss_of(policy, data):
    scored = zip(data, policy.logprobs(data), strict=True)
    return sum(float(policy_gradient(logprobs.numpy(), datum)) for datum, logprobs in scored)


def first_step(policy):
    data = draw_data(policy, seed=0)
    seen = {
        "sampled_logprobs": [datum.sampled_logprobs.tolist() for datum in data],
        "trainer_logprobs": [logprobs.tolist() for logprobs in policy.logprobs(data)],
        "loss_before": loss_of(policy, data),
        "weight_versions": [policy.weight_version],
    }
    result = policy.forward_backward(data, lambda logprobs, datum: -(logprobs * datum.advantages).sum())
    policy.optim_step(lr=1e-4)
    (response,) = policy.sample(data[0].prompt_tokens)
    seen["weight_versions"].append(response.weight_version)
    seen["reported_loss"] = result.loss
    seen["num_checked"] = result.check.num_tokens
    seen["loss_afterwards"] = loss_of(policy, data)
    return seen


def refusal(policy):
    seen = {"state_before": state_of(policy), "message": "it stepped"}
    data = draw_data(policy)
    data[2].sampled_logprobs.view("uint32")[1] ^= 1  # the last bit of one logprob
    policy.forward_backward(data, policy_gradient)
    try:
        policy.optim_step(lr=LR)
    except lockstep.ExactnessError as error:
        seen["message"] = str(error)
    seen["state_refused"] = state_of(policy)
    take_step(policy)
    seen["state_trained"] = state_of(policy)
    return seen


def resumption(policy):
    policy.save("saved")
    seen = {"state_saved": state_of(policy)}
    take_step(policy)
    seen["state_stepped"] = state_of(policy)
    policy.load("saved")
    seen["state_loaded"] = state_of(policy)
    take_step(policy)
    seen["state_stepped_again"] = state_of(policy)
    return seen


def last_samples(policy):
    data = [datum for number in range(1234, 9999, 751) for datum in draw_data(policy, str(number))]
    return [
        {
            "prompt_tokens": datum.prompt_tokens.tolist(),
            "response_tokens": datum.response_tokens.tolist(),
            "logprobs": datum.sampled_logprobs.tolist(),
        }
        for datum in data
    ]


def main(demo_run, example):
    model = Path(demo_run, "demo/model")
    train = runpy.run_path(example)["train"]
    seen = {}
    with lockstep.Policy(model=model, lora={"rank": 8, "alpha": 8}, max_new_tokens=6) as policy:
        seen["first_step"] = first_step(policy)
        seen["refusal"] = refusal(policy)
        seen["resumption"] = resumption(policy)
        policy.load(demo_run)
        asyncio.run(train(policy, num_steps=3))
        seen["last_samples"] = last_samples(policy)
        policy.save("last")
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
