"""Images through the real SGLang engine and Megatron: every sampled logprob is checked against the trainer's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from lockstep.rl.config import MtpConfig, RolloutConfig
from lockstep.rl.datum import Datum
from lockstep.rl.vision.records import digest_pixels
from tests.hosts import Host, Hosts, make_server, make_trainer
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, with_mtp
from tests.policies import LOSS, HostedPolicy, as_data, bits_of, with_params
from tests.seeing import PAD, encoder_for, image_of, request_of
from tests.test_speculation import accept_length, sharpen

WIDE = image_of(3, 7)
TALL = image_of(9, 2)
LARGE = image_of(10, 11)
# Chunks of 48 tokens begin, end and lie wholly inside images. Four long responses do not fit in the cache together.
ENGINE = RolloutConfig(max_batch=4, prefill_chunk=48, cache_tokens=520)
CONTEXT = 220
MIXED = [
    request_of(WIDE, 3),
    request_of(40, TALL, 50, seed=1),
    request_of(20, seed=2),
    *[request_of(5, LARGE, 4, seed=seed) for seed in (3, 4, 5)],
    request_of(2, TALL, WIDE, 9, TALL, 1, seed=6),
    request_of(4, [PAD, PAD], WIDE, [PAD], seed=7),
    *[replace(request_of(7, WIDE.tokens, seed=seed), images=(WIDE,)) for seed in (8, 9)],
]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def specs(models, tmp_path_factory):
    @cache
    def spec(config, quant="awq"):
        folder = edited_copy(models(config, quant), tmp_path_factory.mktemp(config) / "model", sharpen)
        targets = EVERYTHING if config == "moe" else ("all-linear",)
        return replace(with_mtp(model_spec(folder, targets), 16), split=2)

    return spec


@pytest.fixture(scope="module")
def start(specs, trainer_host, device):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        @cache
        def start(config, quant="awq", speculate=0, tp=1):
            if tp > 1 and device.type == "cuda":
                pytest.skip("needs several GPUs")
            spec = specs(config, quant)
            adapter = random_adapter(spec)
            mtp = MtpConfig(lr=1e-2, depth=2)
            trainer = pool.submit(make_trainer, trainer_host, spec, device, adapter, mtp, tokens_per_batch=300)
            served = replace(spec, adapter=spec.adapter.served(speculate > 0))
            host = stack.enter_context(closing(Host()))
            server = make_server(host, served, device, replace(ENGINE, speculate=speculate, tp=tp), CONTEXT)
            stack.callback(server.apply, lambda hosted: hosted.sampler.close())
            encoder = encoder_for(spec, device)
            policy = HostedPolicy(spec, trainer.result(), server, speculate > 0, encoder=encoder)
            policy.encoder = encoder
            return stack.enter_context(closing(policy))

        def restarted(*args, **options):
            policy = start(*args, **options)
            policy.restart(random_adapter(policy.spec))
            return policy

        yield restarted


@pytest.fixture(params=[("vision",), pytest.param(("moe", "fp8"), marks=SLOW)], ids="-".join)
def policy(request, start):
    return start(*request.param)


def test_a_sample_is_exact_and_does_not_depend_on_its_batch_its_chunks_or_the_cache(policy):
    text_before_any_image = policy.draw([MIXED[2]])
    together = policy.draw_checked(MIXED)
    assert bits_of(together[2:3]) == bits_of(text_before_any_image)
    assert bits_of(policy.draw(MIXED[::-1])) == bits_of(together[::-1])
    for request, expected in zip(MIXED[:2], together, strict=False):
        policy.sync()
        assert bits_of(policy.draw([request])) == bits_of([expected])


def test_a_groups_image_is_encoded_and_prefilled_once_and_other_pixels_share_nothing(policy):
    image = image_of(6, 8, seed=1)
    pixels = image.pixels().copy()
    pixels[-1, -1] ^= 128
    other = replace(image, digest=digest_pixels(pixels), pixels=lambda: pixels)
    num_encoded = len(policy.encoder.encoded)

    group = [request_of(40, image, 30, seed=seed) for seed in range(4)]
    length = len(group[0].prompt_tokens)
    drawn = policy.draw_checked(group)
    assert [completion.num_cached_tokens for completion in drawn] == [length - 1] * 4
    (twin,) = policy.draw_checked([request_of(40, other, 30, seed=0)])
    assert twin.num_cached_tokens <= 41  # the text, and the token that opens an image
    assert twin.logprobs[0] != drawn[0].logprobs[0]
    (again,) = policy.draw([request_of(40, image_of(6, 8, seed=1), 30, seed=0)])
    assert (again.num_cached_tokens, bits_of([again])) == (length - 1, bits_of(drawn[:1]))
    assert len(policy.encoder.encoded) == num_encoded + 2


def test_an_episode_goes_on_from_the_cache_and_is_shown_another_image(policy):
    first = request_of(3, WIDE, 8)
    (turn,) = policy.draw([first])
    second = request_of(3, WIDE, 8, turn.tokens.tolist(), 2, TALL, 2)
    (answer,) = policy.draw([second])
    assert answer.num_cached_tokens >= len(first.prompt_tokens) + len(turn.tokens) - 1

    response = np.concatenate([second.prompt_tokens[len(first.prompt_tokens) :], answer.tokens])
    num_observed = len(response) - len(turn.tokens) - len(answer.tokens)
    logprobs = np.concatenate([turn.logprobs, np.zeros(num_observed), answer.logprobs])
    episode = Datum(first.prompt_tokens, response, mask=logprobs != 0, images=second.images, sampled_logprobs=logprobs)
    check = policy.forward_backward([episode.with_arrays(advantages=1.0, weights=1.0)], LOSS).check
    assert (check.failure, check.max_difference) == (None, 0)


def test_a_retracted_request_is_shown_its_images_again(policy):
    """SGLang admits all four, since it expects running requests to need 70% of their limit. They need 544 slots."""
    requests = [request_of(2, image_of(4, 4 + seed), 2, seed=seed, max_new_tokens=108) for seed in range(4)]
    policy.draw(with_params(requests, max_new_tokens=1))  # with their images encoded, they arrive together
    policy.sync()
    completions = policy.draw_checked(requests)
    assert sum(completion.num_retractions for completion in completions) > 0


@pytest.mark.parametrize(
    "engine", [{"config": "vision"}, pytest.param({"config": "moe", "tp": 2}, marks=SLOW)], ids=["dense", "moe-tp2"]
)
def test_drafts_change_no_bit_and_the_head_learns_from_the_images_that_it_drafts_with(start, engine):
    policy = start(**engine, speculate=2)
    plain = start(engine["config"]).draw(MIXED)
    assert bits_of(policy.draw_checked(MIXED)) == bits_of(plain)
    narrowed = with_params(MIXED[:2], top_k=5)  # these steps run outside the graphs
    policy.draw_checked(narrowed)

    lessons = [request_of(2, image_of(2, 6, seed), seed=seed) for seed in range(2)]
    before = policy.draw(lessons)
    policy.sync()
    for _ in range(15):
        policy.train([datum.with_arrays(advantages=0.0) for datum in as_data(lessons, before)], 0.0)
    after = policy.draw(lessons)
    assert bits_of(after) == bits_of(before)
    assert accept_length(before) < 1.5 < 2.3 < accept_length(after)


@SLOW
@pytest.mark.parametrize(
    ("config", "layout"),
    [("vision", {"tp": 2}), ("moe", {"pp": 2}), ("moe", {"dp": 2, "ep": 2}), ("moe", {"tp": 2, "ep": 2})],
    ids=str,
)
def test_every_layout_of_the_trainer_is_exact_and_learns_as_one_rank_does(start, device, config, layout):
    if device.type == "cuda":
        pytest.skip("needs several GPUs")
    one_rank = start(config)
    spec = one_rank.spec
    data = as_data(MIXED, one_rank.draw(MIXED))
    wanted = one_rank.train(data, 0.0)
    with closing(Hosts(2)) as hosts:
        mtp = MtpConfig(lr=1e-2, depth=2)
        trainer = make_trainer(hosts, spec, device, random_adapter(spec), mtp, tokens_per_batch=300, **layout)
        with closing(HostedPolicy(spec, trainer, encoder=one_rank.encoder)) as policy:
            update = policy.train(data, 0.0)
    assert (update.check.failure, update.check.max_difference) == (None, 0)
    assert update.grad_norm == pytest.approx(wanted.grad_norm, rel=0.02)
    assert update.mtp_loss == pytest.approx(wanted.mtp_loss, rel=1e-4)
