"""Puts the run's data, the style and the scripts into one file.

Nothing from the run becomes markup: it all travels as JSON without a `<`, and the scripts make text nodes of it.
"""

import base64
import hashlib
import os
from importlib.resources import files
from pathlib import Path
from string import Template

from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file
from lockstep.rl.run.report.content import Content, read_content
from lockstep.rl.run.report.lines import to_json

REPORT = "report.html"
SCRIPTS = ("dom.js", "headline.js", "charts.js", "view.js", "cards.js", "samples.js", "main.js")  # joined into one


def write_report(run: Path) -> Path:
    """Replaces the run's report in one move. The run may be going on."""
    if not any((run / name).is_file() for name in ("config.toml", "metrics.jsonl")):
        raise UserError(f"{run} is not a run: it has no config.toml and no metrics.jsonl. Name a run's --out folder.")
    own = run / f".{REPORT}.{os.getpid()}"  # the run and `lockstep report` may write at the same time
    try:
        write_file(own, _page(read_content(run)))
        return own.replace(run / REPORT)
    except OSError as error:
        raise UserError(f"The report of {run} cannot be written: {error}.") from None


def _page(content: Content) -> str:
    style = _asset("page.css")
    script = "\n".join(map(_asset, SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=to_json(content).decode(),
    )


def _asset(name: str) -> str:
    return (files("lockstep.rl.run.report") / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
