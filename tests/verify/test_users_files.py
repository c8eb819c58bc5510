"""One start does not feed the next, and `record` leaves a script its files, its signals and its time to save."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from conftest import SCRIPTS, cli, launch, outcome, survivors, wait_for

import parity
from parity.report.terminal import render


@pytest.fixture(autouse=True)
def _scripts(_isolated, monkeypatch):
    shutil.copytree(SCRIPTS / "repos", ".", dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def test_without_reruns_the_layer_is_still_named():
    result = cli("diff", "--no-reruns", "--json", "python quick.py", "python quick.py tanh", expect=1).json
    assert (result["findings"][0]["subject"], sorted(os.listdir(Path(result["out"], "logs")))) == (
        "1",
        ["a.log", "b.log"],
    )
    assert "repeats itself" not in result["findings"][0]["evidence"]


def test_a_rerun_that_does_not_get_there_proves_nothing():
    result = parity.diff("python quick.py", "python quick.py tanh skips-finished")
    assert "repeats itself" not in result.findings[0].evidence
    assert "it made 0 updates, and did not get there" in result.notes[0]


@pytest.mark.thorough
def test_a_script_that_resumes_from_an_earlier_start_is_inconclusive():
    result = parity.diff(*["python resumes_itself.py mine"] * 2, max_steps=12)
    assert (outcome(result)[:2], result.findings[0].subject) == (("inconclusive", "leftover-files"), "mine/last.pt")
    result = parity.diff(*["python resumes_itself.py {out}"] * 2)
    assert (result.verdict, result.coverage.files) == ("identical", 1)
    assert Path(result.about.out, "work/b/last.pt").exists()


def test_a_stale_cache_gives_no_pass():
    commands = "python quick.py caches", "python quick.py caches rescaled"
    for _ in range(2):  # The second time, both read it.
        result = parity.diff(*commands)
        assert (outcome(result)[:2], result.findings[0].subject) == (("inconclusive", "leftover-files"), "cache.pkl")
    assert parity.diff(*commands, shared=["cache.pkl"]).passed


def test_a_stale_cache_gives_no_pass_through_safetensors():
    result = parity.diff("python quick.py maps", "python quick.py maps rescaled")
    assert (result.verdict, result.findings[0].subject) == ("inconclusive", "cache.safetensors")


def test_a_shared_download_is_no_fault():
    result = parity.diff("python quick.py downloads", "python quick.py downloads again")
    assert result.verdict == "identical", render(result)


MAPS = """
import datasets, torch, settings
def rows():
    yield from ({"text": [n, n + settings.GAP, 2, 3]} for n in range(8))
data = datasets.Dataset.from_generator(rows).map(lambda row: {"x": settings.clipped(row["text"])})
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
for row in data:
    model(torch.tensor(row["x"]).float()).sum().backward()
    model.bias.data -= model.bias.grad
"""


def test_the_cache_of_datasets_is_not_trusted():
    Path("maps.py").write_text(MAPS)
    settings = "GAP, MAX_LENGTH = {}, {}\nclipped = lambda text: [min(MAX_LENGTH, n) for n in text]"
    Path("settings.py").write_text(settings.format(1, 64))
    assert parity.check("python maps.py", "base.jsonl", update=True).passed
    Path("settings.py").write_text(settings.format(1, 4))
    result = parity.check("python maps.py", "base.jsonl", reruns=False)
    assert (result.verdict, result.findings[0].update) == ("diverged", 5), render(result)


def test_record_changes_no_file_of_the_users_and_keeps_no_raw_metrics():
    Path("train.log").write_text("mine")
    process = launch("record", "--out", "train", "--", "python", "quick.py", "reports", "hangs")
    wait_for("train.out/hanging", process)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, Path("train.log").read_text(), Path("train.1.log").exists()) == (130, "mine", True)
    assert not any(b"private" in path.read_bytes() for path in Path("train").rglob("*") if path.is_file())


def test_a_trainer_under_a_shell_ends_when_parity_is_killed():
    process = launch("record", "--out", "trace", "--", "sh", "-c", "python quick.py hangs; true")
    wait_for("trace.out/hanging", process)
    trainer = psutil.Process(int(Path("trace.out/hanging").read_text()))
    process.kill()
    process.communicate()
    assert survivors([trainer]) == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "number", "status"), [(["--transparent"], signal.SIGUSR1, 75), ([], signal.SIGTERM, 143)]
)
def test_a_script_gets_its_signal_and_time_to_save(options, number, status):
    process = launch("record", "--out", "trace", *options, "--", "python", "cluster_job.py")
    wait_for("trace/rank-0.jsonl", process)
    time.sleep(0.2)
    process.send_signal(number)
    out, _ = process.communicate()
    assert (process.returncode, Path("checkpoint.txt").read_text()) == (status, "begun\ncomplete\n")
    assert ("update 0" in out) == bool(options)


def test_transparent_passes_everything_through():
    code = (
        "import os, sys; print(input()); print('said', file=sys.stderr); sys.stdout.flush(); os.kill(os.getpid(), 15)"
    )
    process = launch("record", "--transparent", "--", "python", "-c", code)
    out, errors = process.communicate("hello\n")
    assert (process.returncode, out, errors.splitlines()[0]) == (-15, "hello\n", "said")


def test_a_write_that_fails_is_named_and_leaves_no_half_file():
    limited = ["sh", "-c", "ulimit -f 12; exec python quick.py"]
    result = cli("record", "--out", "trace", "--json", "--", *limited, expect=3).json
    assert "a write failed: File too large" in result["reason"]
    assert all(map(json.loads, Path("trace/rank-0.jsonl").read_text().splitlines()))
