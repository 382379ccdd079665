"""The trainer with images, against `Qwen3_5ForConditionalGeneration` and its MoE twin with their own processor.

As in test_against_peft.py, the yardstick is how far transformers in bf16 is from its own result in fp32.
"""

from contextlib import closing, nullcontext

import pytest
import torch
from safetensors.torch import load_file

from lockstep.rl.datum import Datum
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import write_adapter
from tests import peft_reference
from tests.hosts import make_trainer
from tests.models import edited_copy, model_spec, random_adapter, random_tokens, targets_for
from tests.policies import TEMPERATURE, HostedPolicy, as_teacher
from tests.seeing import encoder_for, image_of, placed, prompt_of, random_pixels, sight_of, transformers_inputs
from tests.trainer.inside import expert_choices, gradients

RESPONSE_LENGTH = 24


def data_for(folder):
    """Images that are scaled up, cut to whole tokens and left as they are. The last two data share their prompt."""
    sizes = [(20, 33), (100, 333), (290, 70), (256, 288)]
    tiny, wide, tall, large = (placed(sight_of(folder), random_pixels(*size)) for size in sizes)
    prompts = [prompt_of(tiny, 2), prompt_of(9, wide, 4, tall, tiny, 3), *[prompt_of(3, large, 20)] * 2]
    return [
        Datum(tokens, random_tokens(RESPONSE_LENGTH, seed), images=images, advantages=(-1.0) ** seed, weights=0.01)
        for seed, (tokens, images) in enumerate(prompts)
    ]


def sharpen_attention(tensors):
    """Random heads attend almost evenly, so that positions would hardly matter."""
    for name, tensor in tensors.items():
        if name.endswith("q_norm.weight"):
            tensor += 2


def transformers_results(folder, adapter_folder, dtype, data, choices, plain_positions=False):
    model = peft_reference.load(folder, adapter_folder, dtype)
    logprobs = []
    for datum, experts in zip(data, choices, strict=True):
        inputs = transformers_inputs(folder, datum)
        if plain_positions:
            inputs["position_ids"] = torch.arange(len(datum.all_tokens)).expand(3, 1, -1)
        with peft_reference.breaking_ties_as(model, experts) if not plain_positions else nullcontext():
            logits = model(**inputs, use_cache=False).logits[0, len(datum.prompt_tokens) - 1 : -1]
        targets = torch.tensor(datum.response_tokens)[:, None]
        logprobs.append((logits.float() / TEMPERATURE).log_softmax(-1).gather(1, targets)[:, 0])
    losses = [-(datum.advantages * datum.weights)[0] * own.sum() for datum, own in zip(data, logprobs, strict=True)]
    sum(losses).backward()
    return torch.cat(logprobs).detach(), peft_reference.gradients(model)


@pytest.mark.parametrize(("config", "quant"), [("vision", None), ("moe", "awq")])
def test_logprobs_and_gradients_are_as_close_as_bf16_allows(trainer_host, device, models, tmp_path, config, quant):
    folder = edited_copy(models(config, quant), tmp_path / "model", sharpen_attention)
    spec = model_spec(folder, targets_for(config))
    checkpoint = Checkpoint(folder)
    adapter = random_adapter(spec)
    trainer = make_trainer(trainer_host, spec, device, adapter, tokens_per_batch=200, max_grad_norm=0.0)
    with closing(HostedPolicy(spec, trainer, encoder=encoder_for(spec, device))) as policy:
        data = policy.as_if_sampled(data_for(folder))
        policy.train(data, 0.0)
        by_serving_name = trainer.apply(gradients).renamed(checkpoint.names.to_serving).tensors()
        choices = [trainer.apply(expert_choices, datum) for datum in policy._encoded(data)]
    ours = torch.cat([torch.tensor(datum.sampled_logprobs) for datum in data])
    write_adapter(tmp_path, by_serving_name, spec.adapter, str(folder), checkpoint.geometry.family)
    our_gradients = load_file(tmp_path / "adapter_model.safetensors")

    write_adapter(tmp_path, adapter, spec.adapter, str(folder), checkpoint.geometry.family)
    dense = peft_reference.dense_copy(folder, tmp_path / "dense")
    wanted, wanted_gradients = transformers_results(dense, tmp_path, torch.float32, data, choices)
    bf16, bf16_gradients = transformers_results(dense, tmp_path, torch.bfloat16, data, choices)
    plain, _ = transformers_results(dense, tmp_path, torch.float32, data, choices, plain_positions=True)
    error = (ours - wanted).abs().mean()
    assert error < 1.25 * (bf16 - wanted).abs().mean() < 0.1
    assert (ours - plain).abs().mean() > 3 * error
    peft_reference.check_gradients(our_gradients, wanted_gradients, bf16_gradients)


def another_tower(tensors):
    tensors["model.visual.patch_embed.proj.weight"].neg_()


def test_the_reference_sees_the_images_and_a_teacher_sees_them_through_its_own_tower(
    trainer_host, device, models, tmp_path
):
    spec = model_spec(models("vision"))
    teachers_spec = model_spec(edited_copy(spec.folder, tmp_path / "teacher", another_tower))
    tokens, images = prompt_of(3, image_of(2, 3), 2)
    data = [Datum(tokens, random_tokens(8), images=images)]

    def logprobs(spec, adapter, teacher=None):
        trainer = make_trainer(trainer_host, spec, device, adapter)
        with closing(
            HostedPolicy(spec, trainer, teacher=teacher, encoder=encoder_for(spec, device, teacher))
        ) as policy:
            kinds = [{"teacher": True}, {"reference": True}] if teacher else [{}]
            return [policy.logprobs(data, **kind)[0] for kind in kinds]

    teacher, with_teacher = as_teacher(teachers_spec, spec)
    taught, reference = logprobs(with_teacher, random_adapter(spec), teacher)
    assert torch.equal(reference, *logprobs(spec, spec.adapter.fresh(0)))
    assert torch.equal(taught, *logprobs(teachers_spec, teacher.adapter.tensors))
    assert not torch.equal(taught, *logprobs(spec, teacher.adapter.tensors))
