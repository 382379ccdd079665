import pytest

from benchmarks.comparison import profiles


def kernel(name, start, duration, correlation, grid=(4, 1, 1)):
    arguments = {"correlation": correlation, "grid": list(grid)}
    return {"cat": "kernel", "name": name, "ts": start, "dur": duration, "args": arguments}


def decode_step(step):
    """A graph of two products, the second of which overlaps the first, and a draw outside it."""
    start = 10_000 + 1000 * step
    launch = {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "ts": 0, "dur": 1, "args": {"correlation": 100 + step}}
    products = [kernel("product", start, 300, 100 + step), kernel("product", start + 200, 300, 100 + step, (9, 1, 1))]
    return [launch, *products, kernel("draw", start + 600, 100, 1000 + step)]


def test_a_decode_step_is_told_from_the_prefill_and_overlapping_kernels_count_once():
    events = [kernel("product", 0, 9000, 1), *(event for step in range(40) for event in decode_step(step))]
    profile = profiles.summarize(events[::-1], "cuda")
    assert profile["whole"]["kernels"][0] == {"name": "product", "ms": pytest.approx(29), "launches": 81}
    step = profile["decode_step"]
    assert (step["launches"], step["busy_ms"]) == (3, pytest.approx(0.6))
    rows = [(row["name"], round(row["ms"], 6)) for row in step["kernels"]]
    assert rows == [("4x1x1 product", 0.3), ("9x1x1 product", 0.2), ("4x1x1 draw", 0.1)]
    assert "0.300 ms      1.0 x 4x1x1 product" in profiles.as_text("ours/short_8", profile)


def test_a_trace_with_few_replays_has_no_decode_step():
    assert list(profiles.summarize(decode_step(0), "cuda")) == ["whole"]


def test_a_trace_without_kernels_is_an_error():
    with pytest.raises(RuntimeError, match="no kernel"):
        profiles.summarize([{"ph": "M", "name": "process_name"}], "cuda")
