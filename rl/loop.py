"""The algorithm: prompts -> sample -> reward -> advantages -> forward_backward -> optim_step -> sync -> save, log."""

from functools import partial

from lockstep.rl.algorithms.batch import make_batch
from lockstep.rl.algorithms.distillation import distil, teacher_kl
from lockstep.rl.algorithms.schedules import learning_rate
from lockstep.rl.config import Config
from lockstep.rl.interrupts import uninterrupted
from lockstep.rl.policy import Policy
from lockstep.rl.rewards.failures import report_failures
from lockstep.rl.run.metrics import StepMetrics
from lockstep.rl.run.sample_files import write_samples
from lockstep.rl.run.state import RunState
from lockstep.rl.sampling.checks import check_stale_and_waiting
from lockstep.rl.sampling.evaluation import evaluate
from lockstep.rl.sampling.prefetch import Prefetcher
from lockstep.rl.task.task import Task


def train(policy: Policy, task: Task, run: RunState, config: Config) -> None:
    """Train from the run's position to its last step, or until a callback stops it.

    Step N samples under weight version N - 1, or with --max-staleness under an earlier one, and makes version N.
    With --partial-rollouts it trains on the oldest groups that are whole, and the others go on in later steps.
    Each function is typed to read only its own sections of `config`, so some are given it more than once.
    """
    algorithm = task.algorithm
    loss = algorithm.loss
    evaluation = partial(evaluate, policy, task, config, sampling=config, out=run.path, announce=run.announce)

    with Prefetcher(
        policy, task, config, sampling=config, start=run.position, last_step=config.steps, announce=run.announce
    ) as prefetcher:
        if run.has_unlogged_step:
            run.log_step(evaluation)

        for step in run.remaining_steps():
            metrics = StepMetrics(step, run.announce, task.rewards.has_weight, loss)

            # Sample a group of responses to each prompt, and score them.
            rollout, position = prefetcher.take(step)

            # Compare the rewards within each group.
            batch = make_batch(rollout.groups, config, config.max_new_tokens, step, algorithm)
            write_samples(run.path, step, rollout.groups, batch.advantages)  # first, so that errors can point there
            report_failures(
                rollout.scored, config.reward_max_failures, f"step {step}", rollout.waiting_scored, rollout.has_waited
            )
            metrics.add_rollout(rollout, batch, num_prompts_taken=position.data - run.position.data)

            # Take one optimizer step for each minibatch. No step is taken before the logprobs have been checked.
            lr = learning_rate(config, step)
            with uninterrupted(), metrics.timing("train"), policy.transaction(len(batch.minibatches)):
                data = batch.data
                is_on_policy = rollout.weight_version == policy.weight_version
                check = check_stale_and_waiting(policy, rollout, batch, step, config.stale_check_share, config.seed)
                if check:
                    metrics.add_check(check)
                if algorithm.teacher_coef is not None and batch.trained:
                    data = distil(data, batch.trained, partial(policy.logprobs, teacher=True), algorithm.teacher_coef)
                    metrics.add_teacher_kl(teacher_kl(data))
                if loss.needs_reference:
                    references = zip(data, policy.logprobs(data, reference=True), strict=True)
                    data = [datum.with_arrays(reference_logprobs=logprobs) for datum, logprobs in references]

                for minibatch in batch.minibatches:
                    skipped = loss.skip(data, minibatch, policy.logprobs, is_on_policy)
                    result = policy.forward_backward(
                        data, loss, only=skipped.others(minibatch), check=is_on_policy, entropies=loss.needs_entropies
                    )
                    stats = policy.optim_step(lr, sync=False)
                    metrics.add_update(result, skipped, stats, lr)
                    is_on_policy = False  # the adapter has moved, and the first pass has checked all the data
                run.advance(position, metrics.training_row())

            # Send the new adapter to the sampler.
            with metrics.timing("update_weights"):
                policy.sync()

            run.finish_step(metrics.performance_row(policy, num_gpus=config.rollout.replicas * config.rollout.tp))
            run.log_step(evaluation)
