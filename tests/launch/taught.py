import shutil
from dataclasses import replace

from lockstep.launch.demo import task as demo
from lockstep.launch.settings.resolve import DEMO
from tests.launch.isolated import LOCKSTEP


def with_model_of(taught, out):
    """Spares teaching the demo's model again."""
    shutil.copytree(taught / "demo", out / "demo")
    return out


def demo_command(taught, **changes):
    """`command(out, flags)` is the demo's, with its model taught already, in the folder `taught`."""
    demo.prepare(replace(DEMO, out=str(taught), **changes))
    return lambda out, flags="": [*LOCKSTEP, "train", "--out", with_model_of(taught, out), *flags.split()]
