"""Parity leaves the user's files as each command's first start left them, and one start does not feed the next."""

import json
import os
import shutil
import signal
import sqlite3
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from conftest import SCRIPTS, cli, launch, outcome, survivors, wait_for

import parity
from parity.packages.environments import build_environment
from parity.report.terminal import render


@pytest.fixture(autouse=True)
def _scripts(_isolated, monkeypatch):
    shutil.copytree(SCRIPTS / "repos", ".", dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def names(folder="."):
    return sorted(set(os.listdir(folder)) - set(os.listdir(SCRIPTS / "repos")) - {"runs"})


def assert_marks_of_first_starts():
    assert Path("all.log").read_text() == "none 6\ntanh 6\n"
    assert Path("notes.txt").read_text() == "mine"
    assert Path("notes.txt").stat().st_mode & 0o200
    assert os.readlink("latest") == "tanh-results/deep/step-6.pt"
    assert sqlite3.connect("results.db").execute("select * from runs").fetchall() == [(6,), (6,)]
    for name in ("none", "tanh"):
        assert (Path(f"{name}.txt").read_text(), os.listdir(f"{name}-results/deep")) == ("6", ["step-6.pt"])


def test_reruns_are_undone():
    Path("notes.txt").write_text("mine")
    result = parity.diff("python quick.py marks", "python quick.py marks tanh")
    assert outcome(result) == ("diverged", "forward", 1), render(result)
    assert "Each run repeats itself" in result.findings[0].evidence
    assert_marks_of_first_starts()
    expected = "all.log latest none-results none.txt notes.txt results.db tanh-results tanh.txt"
    assert names() == expected.split()


@pytest.mark.thorough
def test_a_replay_is_undone():
    result = parity.diff("python finally_saves.py none", "python finally_saves.py tanh", replay=True, max_steps=20)
    assert outcome(result) == ("diverged", "forward", 1), render(result)
    assert len(Path("tanh.csv").read_text().splitlines()) == 19
    assert torch.load("tanh.pt", weights_only=True)["step"] == 20


def test_a_rerun_is_undone_even_if_parity_is_killed():
    Path("notes.txt").write_text("mine")
    process = launch("diff", "python quick.py marks", "python quick.py marks tanh hangs-again", "--out", "runs/x")
    wait_for("runs/x/work/b-again*/hanging", process)
    assert Path("notes.txt").read_text() == "m"
    family = process.children(recursive=True)
    process.kill()
    process.communicate()
    assert survivors(family, 60) == []
    assert_marks_of_first_starts()


@pytest.mark.thorough
def test_what_a_shell_writes_is_put_back_or_not_risked():
    Path("run.sh").write_text(
        'rm -rf "out-$1"; mkdir "out-$1"; date +%N >> starts; python quick.py "$1" > "out-$1/log"'
    )
    result = parity.diff("sh run.sh none", "sh run.sh tanh")
    assert "Each run repeats itself" in result.findings[0].evidence, render(result)
    assert (len(Path("starts").read_text().split()), names()) == (2, ["out-none", "out-tanh", "run.sh", "starts"])

    Path("hidden.sh").write_text('echo once >> "$(echo trats | rev)"; python quick.py "$1"')
    result = parity.diff("sh hidden.sh none", "sh hidden.sh tanh")
    assert (result.findings[0].subject, Path("start").read_text()) == ("1", "once\nonce\n")
    assert "start changed while it ran" in result.notes[0]


def test_a_wrapper_goes_no_further_in_a_rerun():
    Path("project").mkdir()
    shutil.copy("quick.py", "project")
    wrapper = 'trap "echo >> $PWD/../trapped" EXIT; echo >> ../starts; python quick.py "$1"; echo >> "../$1.done"'
    Path("project/run.sh").write_text(wrapper)
    result = parity.diff("bash run.sh none", "bash run.sh tanh", cwd_a="project", cwd_b="project")
    assert "Each run repeats itself" in result.findings[0].evidence, render(result)
    assert [len(Path(name).read_text()) for name in ("starts", "trapped", "none.done", "tanh.done")] == [2, 2, 1, 1]
    (kept,) = Path(result.about.out).glob("work/b-again*-displaced/**/starts")
    assert len(kept.read_text()) == 3
    assert "starts during a rerun is not known" in result.notes[0]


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


TRACKED = """
import os, runpy, sys
if "tensorboard" in sys.argv:
    from torch.utils.tensorboard import SummaryWriter
    SummaryWriter(os.environ["BOARD"]).add_scalar("loss", 1)
    os.system(f"ls {os.environ['BOARD']} | wc -l")
else:
    import mlflow, wandb
    mlflow.set_tracking_uri(f"sqlite:///{os.environ['BOARD']}.db")
    mlflow.start_run()
    print(mlflow.MlflowClient(f"sqlite:///{os.environ['BOARD']}.db").tracking_uri, wandb.init(mode="offline").disabled)
runpy.run_path("quick.py")
"""


def test_a_rerun_makes_no_run_in_tensorboard(monkeypatch):
    monkeypatch.setenv("BOARD", "board")
    Path("tracked.py").write_text(TRACKED)
    result = parity.diff("python quick.py", "python tracked.py tensorboard tanh")
    (again,) = Path(result.about.out).glob("logs/b-again*.log")
    assert (len(os.listdir("board")), again.read_text().split()[-1]) == (1, "1")


@pytest.mark.network
@pytest.mark.slow
def test_a_rerun_makes_no_run_in_wandb_or_mlflow(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build_environment(["mlflow", "wandb"], sys.executable).folder))
    monkeypatch.setenv("BOARD", "board")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    Path("tracked.py").write_text(TRACKED)
    result = parity.diff("python quick.py", "python tracked.py tanh")
    (again,) = Path(result.about.out).glob("logs/b-again*.log")
    assert "/mlflow True" in again.read_text()
    assert sqlite3.connect("board.db").execute("select count(*) from runs").fetchall() == [(1,)]
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1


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
