import os
import signal
from collections import defaultdict
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.hosts import Host
from tests.models import make_model

settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share their engines, so they stay on one of xdist's workers."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(str(item.path.relative_to(item.config.rootpath))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module")
def host():
    with closing(Host()) as host:
        yield host


@pytest.fixture(scope="session")
def _trainer_hosts():
    hosts = defaultdict(Host)
    yield hosts
    for host in hosts.values():
        host.close()


@pytest.fixture(scope="session")
def trainer_host(_trainer_hosts, device):
    """One process per device imports Megatron, and builds every trainer that the tests ask for."""
    return _trainer_hosts[device.type]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(config, quant)` is the folder of a tiny checkpoint. Tests that change one must copy it."""
    root = tmp_path_factory.mktemp("models")
    build = cache(lambda config, quant: make_model(root / f"{config}-{quant}", config, quant))
    return lambda config, quant=None: build(config, quant)


@pytest.fixture(scope="session")
def real():
    """Real configs, templates and data, which are not part of the repository."""
    folder = Path(os.environ.get("LOCKSTEP_REAL", Path(__file__).parents[2] / "shared" / "real"))
    if not folder.is_dir():
        pytest.skip(f"needs the real configs and data in {folder}")
    return folder
