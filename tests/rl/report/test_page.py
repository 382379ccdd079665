"""The report in a real browser."""

import math

import pytest

from rl.report import write_report
from tests.rl.report.browser import chromium
from tests.rl.report.folders import DIFFERENCE, TRACEBACK, make_run, metrics, ordinary_run, sample

HOSTILE = (
    "</script><script>window.broken = 1</script><img src=x onerror='window.broken = 1'><!--<script>"
    '"><svg onload=alert(1)></style></title> &lt; $data ${script} \\u003c \u2028\u2029\u202e \0 \U0001f600'
)


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def show(tab, run, **options):
    report = write_report(run)
    tab.open(report, **options)
    assert tab.errors() == []
    assert [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")] == [report.as_uri()]


def responses(tab):
    return tab.texts(".answer .message:not(.given) pre")


def test_the_page_shows_the_headline_the_curves_and_the_settings(tab, tmp_path):
    show(tab, ordinary_run(tmp_path))
    assert tab.texts("#model") == ["model Qwen/Qwen3.5-4B"]
    assert tab.texts("#headline .value") == ["4", "0.5", "0.75", "0"]
    legends = ["mean 0.5format 0.25", "score 0.75pass@4 0.875", "mean tokens 96", "largest 0"]
    assert tab.texts("#main-charts .legend") == legends
    assert tab.texts("#other-charts h3") == ["train/entropy"]
    assert tab.texts("#settings-list div") == ["modelQwen/Qwen3.5-4B", "steps10", "lora.rank8"]
    heights = tab.run("[...document.querySelector('svg').querySelectorAll('.curve')].map((c) => c.getBBox().height)")
    assert heights[0] > 20 and heights[1] == pytest.approx(2 * heights[0], abs=0.3)


def test_a_curve_is_read_by_keyboard_and_by_mouse(tab, tmp_path):
    show(tab, ordinary_run(tmp_path))
    tab.run("document.querySelector('svg').focus()")
    tab.press("ArrowLeft")
    assert (tab.texts("figcaption span")[0], tab.texts(".legend")[0]) == ("step 3", "mean 0.375format 0.1875")
    box = tab.run("document.querySelector('svg').getBoundingClientRect().toJSON()")
    tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["left"] + 50, y=box["top"] + 50)
    assert tab.texts(".legend")[0] == "mean 0.125format 0.0625"


def test_samples_are_chosen_sorted_filtered_and_searched(tab, tmp_path):
    show(tab, ordinary_run(tmp_path))
    assert tab.texts(".answer .role") == ["failure", "assistant", "tool", "assistant"]
    assert tab.texts(".facts > *")[-2:] == ["reward 1", "5 tokens"]
    tab.enter("sort", "Highest reward")
    assert tab.texts(".facts > :first-child") == ["reward 1", "no reward", "reward 0.5", "reward 0"]
    tab.enter("filter", "Failed")
    assert (responses(tab), tab.texts(".failure pre")) == (["oops"], [TRACEBACK])
    tab.enter("filter", "All samples")
    tab.enter("search", "GUESS (1+")
    assert (responses(tab), tab.texts("mark")) == (["a guess (1+1)"], ["guess (1+"])
    tab.enter("search", "")
    tab.enter("step", "1")
    assert responses(tab) == ["early"]
    tab.enter("series", "Evaluation: test")
    assert len(tab.texts(".group")) == 20
    tab.run("document.getElementById('more').click()")
    assert len(tab.texts(".group")) == 30 and tab.errors() == []


def test_whatever_the_run_holds_stays_text(tab, tmp_path):
    text, name = HOSTILE + " \ud800", "<img src=x onerror=alert(1)>"
    row = metrics(1) | {f"rollout/reward/{text}": 1, f"eval/{name}": 1, text: 2, "__proto__": 3}
    said = [{"role": text, "content": text}]
    line = sample(0, None, text, prompt=said, label=text, source=text, failure=text, reward_parts={text: 1})
    files = {"samples/step-000001": [line, line | {"turns": said}], f"eval/step-000001-{name}": [line]}
    show(tab, make_run(tmp_path / name, [row], files, system_prompt=HOSTILE, model=name))
    shown = HOSTILE + " \ufffd"
    assert tab.texts("pre") == [shown] * 6 and tab.texts(".role").count(shown) == 2
    assert tab.texts("h1") == [name] and HOSTILE in tab.texts("#settings-list dd")
    assert text in tab.texts("h3") and f"Evaluation: {name}" in tab.texts("option")
    tab.enter("search", "<img src")
    assert tab.texts("mark") == ["<img src"] * 6
    assert tab.run("[window.broken, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert tab.errors() == []


def test_the_policy_would_stop_markup_that_did_get_in(tab, tmp_path):
    report = write_report(ordinary_run(tmp_path))
    report.write_text(report.read_text().replace("<main>", "<main><script>window.broken = 1</script>"))
    tab.open(report)
    assert tab.run("window.broken") is None and "Content Security Policy" in str(tab.errors())


@pytest.mark.parametrize(
    ("rows", "headline"),
    [
        ([], ["none"]),
        ([{"step": 0, "eval/step": 0, "eval/test": 0.25}], ["0", "0.25"]),
        ([metrics(1)], ["1", "0.125", "0"]),
        ([metrics(1) | {DIFFERENCE: 1e-9}, metrics(2)], ["2", "0.25", "1e-9"]),
        ([metrics(1) | {DIFFERENCE: math.nan}, metrics(2) | {"rollout/raw_reward": None}], ["2", "n/a", "not finite"]),
        ([{"step": step, "rollout/raw_reward": math.inf} for step in (1, 2)], ["2", "n/a"]),
    ],
)
def test_a_run_with_few_or_no_numbers_has_a_true_headline(tab, tmp_path, rows, headline):
    show(tab, make_run(tmp_path, rows))
    assert tab.texts("#headline .value") == headline


def test_the_page_says_what_was_thinned(tab, tmp_path):
    files = {f"samples/step-{step:06}": [sample(0, 1.0)] for step in range(1, 100)}
    files["samples/step-000100"] = [sample(index // 8, 1.0) for index in range(2400)]
    show(tab, make_run(tmp_path, map(metrics, range(1, 1001)), files))
    curves, samples = tab.texts("#curves-note, #samples-note")
    assert "thinned" in curves and "2,048 of that file's 2,400 samples" in samples and "60 of the run's 100" in samples


def test_it_fits_a_phone_and_follows_the_colour_scheme(tab, tmp_path):
    run, colours = ordinary_run(tmp_path / ("long" * 30)), set()
    for scheme in ("light", "dark"):
        show(tab, run, width=360, scheme=scheme)
        assert tab.run("document.documentElement.scrollWidth") <= 360
        colours.add(tab.run("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
