import shutil
from dataclasses import replace

from launch import demo
from launch.settings import DEMO
from tests.launch.isolated import LOCKSTEP


def demo_command(taught, **changes):
    """`command(out, flags)` is the demo's, with its model taught already, in the folder `taught`."""
    demo.prepare(replace(DEMO, out=str(taught), **changes))

    def command(out, flags=""):
        shutil.copytree(taught / "demo", out / "demo")
        return [*LOCKSTEP, "train", "--out", out, *flags.split()]

    return command
