"""Long runs of the demo with Ray: many faults, two nodes, staleness, growth and a full disk. `-m slow` runs them."""

import random
import shutil
import statistics
from collections import defaultdict

import pytest

from lockstep.rl.formats.run_checkpoint import read_checkpoint
from tests.launch.faults import EARLY, VICTIMS, survive
from tests.launch.isolated import Isolated
from tests.launch.taught import demo_command
from tests.rl.loop.common import check_partial_run
from tests.runs import outcome, read_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return demo_command(tmp_path_factory.mktemp("taught"))


@pytest.mark.parametrize(
    ("layout", "faults"),
    [
        ("", [*VICTIMS, *EARLY, *EARLY]),
        ("--trainer.dp 2 --rollout.replicas 2", [*EARLY, "trainer", "scheduler", "hung sampler"]),
    ],
    ids=["one each", "two each"],
)
def test_twenty_faults_at_random_moments_change_nothing(train, tmp_path, layout, faults):
    flags = f"{layout} --steps {5 * len(faults)} --save-every 3 --eval-every 7 --eval-prompts 50 --max-restarts 5"
    with Isolated(train(tmp_path / "unbroken", flags), tmp_path) as command:
        command.finish()
    draw = random.Random(len(faults))
    arguments = train(tmp_path / "broken", f"{flags} --rollout.stall-timeout 10")
    survive(arguments, tmp_path, draw.sample(faults, len(faults)), draw, early_share=0.3)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")


TWO_NODES = """set -e
unset GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME  # the run must find the link between the two namespaces itself
echo '{}' > ~/ray_bootstrap_config.yaml  # else the dashboard asks cloud metadata addresses where it is
ray get-auth-token --generate > /dev/null
options='--block --disable-usage-stats --object-store-memory 200000000'
# The second node has a network of its own, and does not see the runs' folders or the model in them.
unshare --net --mount sh -c 'mount -t tmpfs none runs && touch hidden && exec sleep 2000' &
other=$!
for tenth in $(seq 100); do [ -e hidden ] && break; sleep 0.1; done
ip link add name one type veth peer name two netns $other
ip address add 192.0.2.1/24 dev one && ip link set one up
there="nsenter --target $other --net --mount --wd=$PWD"
$there sh -c 'ip link set lo up && ip address add 192.0.2.2/24 dev two && ip link set two up'
ray start --head --node-ip-address 192.0.2.1 --include-dashboard false \\
  --resources '{"here": 1, "any": 1}' $options > one.log 2>&1 &
for second in $(seq 120); do grep -q 'runtime started' one.log && break; sleep 1; done
$there ray start --address 192.0.2.1:6379 --node-ip-address 192.0.2.2 \\
  --resources '{"there": 1, "any": 1}' $options > two.log 2>&1 &
for second in $(seq 120); do grep -q 'runtime started' two.log && break; sleep 1; done
export RAY_ADDRESS=192.0.2.1:6379
lockstep train --out runs/apart --steps 3 --trainer.resource here --rollout.resource there
lockstep train --out runs/across --steps 3 --trainer.dp 2 --trainer.resource any --rollout.resource there
"""


def test_two_nodes_with_networks_of_their_own_and_no_shared_storage(train, tmp_path):
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, to join two network namespaces")
    apart, across, alone = (tmp_path / f"runs/{name}" for name in ("apart", "across", "alone"))
    train(apart), train(across)
    with Isolated(["bash", "-c", TWO_NODES], tmp_path, RAY_USAGE_STATS_ENABLED="0", PYTHONUNBUFFERED="1") as command:
        output = command.finish(900)
    assert output.count("so it is copied") == 1 and "2 ranks on 192.0.2." in output and ", 192.0.2." in output, output
    with Isolated(train(alone, "--steps 3"), tmp_path) as command:
        command.finish()
    assert outcome(apart) == outcome(alone)
    assert outcome(across)["samples/step-000001.jsonl"] == outcome(alone)["samples/step-000001.jsonl"]


def test_with_staleness_one_the_demo_still_learns(train, tmp_path):
    with Isolated(train(tmp_path / "run", "--max-staleness 1"), tmp_path) as command:
        command.finish()
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    print(f"held out: {rows[0]['eval/heldout']} to {rows[-1]['eval/heldout']}")
    assert rows[-1]["eval/heldout"] > rows[0]["eval/heldout"] + 0.4
    assert {(row["rollout/staleness"], row["train/train_rollout_logprob_max_diff"]) for row in rows[2:]} == {(1, 0)}


def test_with_partial_rollouts_the_demo_still_learns(train, tmp_path):
    with Isolated(train(tmp_path / "run", "--partial-rollouts true --span-tokens 5"), tmp_path) as command:
        command.finish()
    first, *_, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    print(f"held out: {first['eval/heldout']} to {last['eval/heldout']}")
    assert last["eval/heldout"] > first["eval/heldout"] + 0.4
    check_partial_run(tmp_path / "run")


def test_no_process_keeps_growing_over_500_steps(train, tmp_path):
    metrics = tmp_path / "run/metrics.jsonl"
    seen = defaultdict(dict)
    names = {}
    with Isolated(train(tmp_path / "run", "--steps 500 --eval-prompts 50"), tmp_path) as command:
        for step in range(105, 500, 10):
            command.wait_until(lambda step=step: metrics.exists() and metrics.read_bytes().count(b"\n") > step)
            for process in command.alive():
                name = names.setdefault(process.pid, (process.pid, " ".join(process.cmdline()).strip()[-70:]))
                seen[name][step] = process.memory_full_info().uss / 2**20, process.num_fds()
        command.finish()
    lasting = {name: list(readings.values()) for name, readings in seen.items() if len(readings) == 40}
    assert all(any(part in name for _, name in lasting) for part in ("Trainer", "Sampler", "multiprocessing-fork"))
    growth = {}
    for name, readings in lasting.items():
        early, middle, late = (
            [statistics.median(c) for c in zip(*readings[i : i + 8], strict=True)] for i in (0, 16, 32)
        )
        print(f"{name}: MiB and open files {early} {middle} {late}")
        growth[name] = late[0] - middle[0], late[1] - middle[1]
    assert {name: more for name, more in growth.items() if more[0] > 5 or more[1] > 1} == {}


FULL_DISK = """set -e
mkdir disk && mount -t tmpfs -o size=6m none disk && cp -r run disk/
status=0 && lockstep train --out disk/run --save-every 1 --eval-prompts 4 --wandb.mode disabled || status=$?
echo "status $status" && cp -r disk/run full
"""


def test_a_full_disk_stops_the_run_and_leaves_its_last_checkpoint_whole_beside_another_run(train, tmp_path):
    train(tmp_path / "run")
    both = f"lockstep train --out other --steps 3 & other=$!\n{FULL_DISK}wait $other"
    train(tmp_path / "other")
    with Isolated(["unshare", "--mount", "bash", "-c", both], tmp_path) as command:
        output = command.finish()
    assert "status 1" in output and "No space left" in output and "Traceback" not in output, output
    saved = sorted((tmp_path / "full/checkpoints").iterdir())
    assert [read_checkpoint(path).position.step for path in saved] == list(range(1, len(saved) + 1)) != []
    assert (
        outcome(tmp_path / "other")["samples/step-000002.jsonl"]
        == outcome(tmp_path / "full")["samples/step-000002.jsonl"]
    )
