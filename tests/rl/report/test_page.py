"""The report in a real browser."""

import math
from dataclasses import replace

import pytest

from lockstep.rl.run.changes import Change, write_changes
from lockstep.rl.run.report import content, write_report
from tests.rl.report.browser import chromium
from tests.rl.report.folders import DIFFERENCE, TRACEBACK, make_run, metrics, ordinary_run, sample, scores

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
    assert tab.texts("#headline .card:nth-child(3) .muted") == ["at step 4", "from 0.25 at step 0"]
    assert tab.texts("#status b, #headline .good") == ["Finished", "0"]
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
    assert tab.texts(".facts > :first-child") == ["reward 1", "left out", "reward 0.5", "reward 0"]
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
    text = HOSTILE + " \ud800"
    name = "<img src=x onerror=alert(1)>"
    row = metrics(1) | {f"rollout/reward/{text}": 1, f"eval/{name}": 1, text: 2, "__proto__": 3}
    said = [{"role": text, "content": text}]
    line = sample(0, None, text, prompt=said, label=text, source=text, failure=text, reward_parts={text: 1})
    files = {"samples/step-000001": [line, line | {"turns": said}], f"eval/step-000001-{name}": [line]}
    run = make_run(tmp_path / name, [row], files, state="failed", cause=text, system_prompt=HOSTILE, model=name)
    write_changes(run, [Change(0, text)])
    show(tab, run)
    shown = HOSTILE + " \ufffd"
    assert tab.texts("pre") == [shown] * 7 and tab.texts(".role").count(shown) == 2
    assert tab.texts("#changes li") == [f"After step 0: {shown}"]
    assert tab.texts("h1") == [name] and HOSTILE in tab.texts("#settings-list dd")
    assert shown in tab.texts("h3") and f"Evaluation: {name}" in tab.texts("option")
    tab.enter("search", "<img src")
    assert tab.texts("mark") == ["<img src"] * 6
    tab.enter("series", f"Evaluation: {name}")
    tab.reload()
    assert tab.values("series", "search") == [f"Evaluation: {name}", "<img src"]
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
        ([], ["0", "not checked"]),
        ([{"step": 0, "base/perplexity": 20.0}], ["0", "20", "not checked"]),
        (
            [metrics(step) | {DIFFERENCE: math.nan, "rollout/raw_reward": math.inf} for step in (1, 2)],
            ["2", "n/a", "not finite"],
        ),
    ],
)
def test_a_run_with_few_or_no_numbers_has_a_true_headline(tab, tmp_path, rows, headline):
    show(tab, make_run(tmp_path, rows))
    assert tab.texts("#headline .value") == headline
    assert tab.texts("#headline .good") == []


def test_the_cause_of_a_failure_is_in_sight_and_nothing_is_green(tab, tmp_path):
    cause = "The trainer and the sampler disagree at sample 3, response token 7 (id 11)."
    show(tab, make_run(tmp_path, [metrics(1)], state="failed", cause=cause))
    assert tab.texts("#status.bad b, #status pre, #headline .bad") == ["Failed", cause, "mismatch"]
    assert tab.run("document.querySelector('#status pre').getBoundingClientRect().bottom") < 250
    assert tab.texts(".good") == []


def test_penalties_and_samples_left_out_are_told_apart(tab, tmp_path):
    lines = [
        sample(0, -1.0, "penalized", failure="boom"),
        sample(0, None, "unreachable", failure="no answer"),
        sample(0, None, "none"),
        sample(0, -0.5, "scored"),
    ]
    show(tab, make_run(tmp_path, files={"samples/step-000001": lines}))
    assert tab.texts(".facts > :first-child") == ["reward -1", "left out", "left out", "reward -0.5"]
    assert tab.texts(".facts > :nth-child(2)")[:3] == [
        "a penalty, since the reward failed",
        "the reward failed",
        "the reward was None",
    ]
    assert tab.texts(".group summary span")[:3] == ["mean reward -0.75", "2 failed", "2 left out"]
    assert tab.texts(".above pre") == ["scored"]
    tab.enter("filter", "Failed")
    assert responses(tab) == ["penalized", "unreachable"]
    tab.enter("filter", "Left out")
    assert responses(tab) == ["unreachable", "none"]


def test_the_controls_agree_with_the_samples_after_back_forward_a_reload_and_a_link(tab, tmp_path):
    files = {f"samples/step-{step:06}": [sample(0, 1.0, f"at {step}")] for step in (3, 40, 80)}
    show(tab, make_run(tmp_path, files=files | {"eval/step-000000-test": [sample(0, 1.0, "held out")]}))
    report = tmp_path / "report.html"

    def shown():
        return [*tab.values("series", "step", "search"), *responses(tab)]

    tab.enter("step", "3")
    tab.run("document.querySelector('nav a').click()")
    tab.enter("step", "80")
    tab.go(-1)
    assert shown() == ["Training", "3", "", "at 3"]
    tab.go(1)
    assert shown() == ["Training", "80", "", "at 80"]
    tab.enter("series", "Evaluation: test")
    tab.enter("search", "hel")
    tab.enter("search", "held")
    tab.reload()
    assert shown() == ["Evaluation: test", "0", "held", "held out"]
    link = tab.run("location.hash")
    tab.go(-2)
    assert shown() == ["Training", "80", "", "at 80"]

    tab.open(report, fragment="#step=41&series=gone&filter=constructor&beside=3")
    assert shown() == ["Training", "40", "", "at 40"]
    assert tab.texts("#samples-note")[0].startswith('This page does not hold "gone" or step 41.')
    (tmp_path / "other.html").write_text("<p>Another page")
    tab.open(tmp_path / "other.html")
    tab.go(-1)
    assert shown() == ["Training", "40", "", "at 40"]
    tab.open(report, fragment=link)
    assert shown() == ["Evaluation: test", "0", "held", "held out"]
    assert tab.errors() == []


def evaluated_run(folder):
    """Between steps 10 and 20 the evaluation's rows were reversed, and one was added."""
    files = {}
    for step, rows in {0: range(60), 10: range(60), 20: range(60, -1, -1)}.items():
        files[f"eval/step-{step:06}-test"] = [
            sample(place, step / 20, f"{row} at {step}" + "\nmore" * step, prompt=f"row {row}", label="1")
            for place, row in enumerate(rows)
        ]
    run = make_run(folder, [scores(step, step / 20) for step in (0, 10, 20)], files)
    write_changes(run, [Change(10, "the evaluation data changed")])
    return run


def card(row):
    """A script's expression for the card of that row."""
    return (
        f"[...document.querySelectorAll('.group')].find((c) => c.querySelector('.preview').textContent === 'row {row}')"
    )


def first_lines(tab, row):
    return tab.run(f"[...{card(row)}.querySelectorAll('.answer pre')].map((pre) => pre.innerText.split('\\n')[0])")


def test_changing_the_step_keeps_the_reader_at_the_same_row(tab, tmp_path):
    show(tab, evaluated_run(tmp_path))
    tab.run("document.getElementById('more').click()")
    tab.run(f"{card(35)}.scrollIntoView({{block: 'center'}}); {card(35)}.firstChild.click()")
    top = tab.run(f"{card(35)}.getBoundingClientRect().top")
    for step in (0, 10):
        tab.enter("step", str(step))
        tab.settle()
        assert first_lines(tab, 35) == [f"35 at {step}"]
        assert tab.run(f"{card(35)}.getBoundingClientRect().top") == pytest.approx(top, abs=2)
    assert 0 <= tab.run("document.getElementById('step').getBoundingClientRect().top") < top
    tab.go(-1)
    assert first_lines(tab, 35) == ["35 at 0"]
    assert tab.run(f"{card(35)}.getBoundingClientRect().top") == pytest.approx(top, abs=2)
    tab.reload()
    assert first_lines(tab, 35) == ["35 at 0"]
    assert 0 < tab.run(f"{card(35)}.getBoundingClientRect().top") < 800


def test_two_steps_stand_side_by_side_and_no_reward_is_compared_across_a_change(tab, tmp_path):
    show(tab, evaluated_run(tmp_path))
    tab.enter("beside", "0")
    assert first_lines(tab, 59) == ["59 at 0", "59 at 20"]
    assert "holds no such row" in tab.run(f"{card(60)}.innerText")
    boxes = tab.run(f"[...{card(59)}.querySelectorAll('.side')].map((side) => side.getBoundingClientRect().toJSON())")
    assert boxes[0]["top"] == boxes[1]["top"] and boxes[0]["right"] < boxes[1]["left"]
    assert set(tab.texts(".facts b, .group summary .muted")) == {"reward 1", "reward 1 at step 20"}
    tab.enter("step", "10")
    assert tab.texts(".group summary .muted")[0] == "reward 0 at step 0, 0.5 at step 10"


def test_a_change_is_listed_and_marked_and_breaks_the_curve(tab, tmp_path):
    show(tab, evaluated_run(tmp_path))
    assert tab.run("document.getElementById('changes-list').innerText") == "After step 10: the evaluation data changed"
    assert tab.texts("svg .change") == ["After step 10: the evaluation data changed"]
    path = tab.run("document.querySelector('svg .curve').getAttribute('d')")
    assert [letter for letter in path if letter.isalpha()] == ["M", "L", "M"]


def test_the_page_says_what_was_thinned(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "BUDGET", replace(content.BUDGET, size=20_000))
    files = {f"samples/step-{step:06}": [sample(0, 1.0)] for step in range(1, 100)}
    files["samples/step-000100"] = [sample(index // 8, 1.0) for index in range(240)]
    show(tab, make_run(tmp_path, map(metrics, range(1, 1001)), files))
    curves, samples = tab.texts("#curves-note, #samples-note")
    assert "thinned" in curves
    assert f"this page has {len(responses(tab)) + 8} of that file's 240 samples" in samples  # the third group is shut
    assert f"Thinned to {len(tab.texts('#step option'))} of 100 steps" in samples


def test_it_fits_a_phone_and_follows_the_colour_scheme(tab, tmp_path):
    run = ordinary_run(tmp_path / ("long" * 30))
    colours = set()
    for scheme in ("light", "dark"):
        show(tab, run, width=360, scheme=scheme)
        assert tab.run("document.documentElement.scrollWidth") <= 360
        colours.add(tab.run("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
