import subprocess
import sys

import pytest

from benchmarks.comparison.sides import Measurements
from benchmarks.speculation import table
from tests.launch.isolated import ROOT


def test_the_table_has_ratios_of_medians_and_needs_equal_samples():
    runs = {"0 drafts/8": (0.004, 0.009, 0.003), "3 drafts/8": (0.006,)}
    found = Measurements({side: [{"seconds": s, "checksum": 1} for s in times] for side, times in runs.items()})
    assert table(found, [3], [8]).endswith("| 8 | 4.00 | 6.00 | 1.50 |")
    found.runs["3 drafts/8"][0]["checksum"] = 2
    with pytest.raises(RuntimeError, match="changed a token"):
        table(found, [3], [8])


@pytest.mark.slow
def test_the_command_runs_on_a_tiny_model(models):
    flags = "--drafts 2 --requests 1 3 --new-tokens 40 --rounds 1".split()
    command = [sys.executable, ROOT / "benchmarks/speculation.py", models("vision", "awq"), *flags]
    *_, one, three = subprocess.check_output(command, text=True, timeout=500).splitlines()
    assert one.startswith("| 1 |") and float(three.split("|")[4]) > 1
