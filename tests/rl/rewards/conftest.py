import pytest

from lockstep.rl.pool import Pool


@pytest.fixture(scope="module")
def pool():
    with Pool(1, 60.0) as pool:
        yield pool
