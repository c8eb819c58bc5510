from pathlib import Path

import psutil
import pytest
from conftest import cli

from parity.bench.backends import recommend
from parity.bench.timing import Timer, ratio
from parity.errors import RunFailed
from parity.launch.files.footprint import FilePolicy
from parity.launch.sides import command_side, split_command
from parity.report.bench import render_text


def test_a_ratio_comes_with_an_interval():
    assert ratio([2, 4, 6], [1, 2, 3]) == pytest.approx({"ratio": 2, "low": 2, "high": 2})
    noisy = ratio([1.1, 0.9, 1.0], [1, 1, 1])
    assert noisy["low"] < 0.8 < 1.2 < noisy["high"]


@pytest.mark.parametrize(
    ("lightning", "faster", "words"),
    [
        ([1.20, 1.21, 1.19], "accelerate", "Accelerate is faster"),
        ([0.80, 0.81, 0.79], "lightning", "Lightning is faster"),
        ([1.30, 0.90, 1.10], None, "no measurable difference"),
        ([1.005, 1.005, 1.005], None, "no measurable difference"),
    ],
)
def test_the_recommendation_claims_no_more_than_the_evidence(lightning, faster, words):
    named, sentence = recommend({2: ratio(lightning, [1, 1, 1])})
    assert named == faster
    assert words in sentence


STEPS = """
import os, sys, torch
name, optimizer = sys.argv[1], torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
for step in range(6):
    if name == "crashes" and step == 2:
        raise RuntimeError("no more")
    os.write(os.open("order", os.O_WRONLY | os.O_CREAT | os.O_APPEND), name[0].encode())
    optimizer.step()
"""


def time_scripts(folder, take_turns, *names):
    Path("steps.py").write_text(STEPS)
    sides = {name: command_side(split_command(f"python steps.py {name}")) for name in names}
    return Timer(folder, ranks=1, warm_up=1, timeout=120, take_turns=take_turns).time(sides)


@pytest.mark.thorough
@pytest.mark.parametrize(("take_turns", "order"), [(True, "abaaabbbaabb"), (False, "aaaaaabbbbbb")])
def test_only_one_side_runs_at_a_time(tmp_path, take_turns, order):
    timings = time_scripts(tmp_path, take_turns, "a", "b")
    assert Path("order").read_text() == order
    assert [len(timing.steps) for timing in timings.values()] == [5, 5]


def test_a_crash_does_not_leave_the_others_waiting(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(RunFailed, match="no more"):
        time_scripts(tmp_path, True, "a", "crashes")
    assert set(psutil.Process().children()) <= before


@pytest.mark.thorough
def test_bench_times_three_backends():
    result = cli("bench", "mrpc", "--preset", "offline", "--rounds", 2, "--max-steps", 12, "--json").json
    assert result["verdict"] == "identical"
    assert [row["backend"] for row in result["results"]] == ["lightning", "accelerate", "bare"]
    for row in result["results"]:
        assert row["data_wait_seconds"] > 0 and row["step_seconds_median"] <= row["step_seconds_p95"]
        assert min(row["evaluation_seconds"], row["startup_seconds"], *row["peak_memory_bytes"]) > 0
    assert result["recommendation"] in render_text(result)
    assert Path(result["report"]).read_text().count("<svg") == 4


TRAINS = """
import os, sys, torch
torch.manual_seed(0)
assert not os.path.exists("last.pt"), "an earlier start was not isolated"
model, data = torch.nn.Linear(2, 1), torch.arange(400.0).view(200, 2).sin()
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]))
for batch in torch.utils.data.DataLoader(data, 4) if "loader" in sys.argv else data.split(4):
    model(batch).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
    with torch.no_grad():
        model.eval()(data) if "evaluates" in sys.argv and batch.equal(data[8:12]) else None
    model.train()
"""


@pytest.mark.slow
def test_bench_times_commands_and_says_whether_they_did_the_same_work():
    Path("train.py").write_text(TRAINS)
    commands = [f"python train.py {words}" for words in ("0.1 loader", "0.1", "0.2 loader <b>")]
    result = cli("bench", *commands, "--rounds", 2, "--max-steps", 8, "--json", expect=1).json
    assert [each["verdict"] for each in result["comparisons"]] == ["identical", "diverged"]
    assert [row["data_wait_share"] is None for row in result["results"]] == [False, True, False]
    assert "train.py 0.2 loader '<b>' trains differently" in result["recommendation"]
    assert result["faster"] != result["results"][2]["label"]
    page = Path(result["report"]).read_text()
    assert ("learning-rate" in page, "<b>'" in page, Path("last.pt").exists()) == (True, False, False)


@pytest.mark.parametrize(("words", "steps"), [("loader", 7), ("evaluates", 6)])
def test_examples_are_counted_and_evaluation_is_left_out(tmp_path, words, steps):
    Path("train.py").write_text(TRAINS)
    side = command_side(split_command(f"python train.py 0.1 {words}"))
    (out := tmp_path / "out").mkdir()
    timer = Timer(out, 0, 1, 120, take_turns=False, policy=FilePolicy([side.words], isolated=True), stop_after=8)
    timing = timer.time({"a": side})["a"]
    assert (timing.examples, len(timing.steps)) == (4, steps)
