"""Each verb that reruns, beside a second job in the same folder. No byte of that job's or the user's changes."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import SCRIPTS, cli, git, launch, slow, survivors, wait_for

USERS = ("model.pt", "a.pt", "b.pt", "c.txt", "../d.txt", "notes.txt")
RUN = "python careless.py"


@pytest.fixture(autouse=True)
def _project(_isolated, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    shutil.copy(SCRIPTS / "repos/careless.py", ".")
    for name in USERS:
        Path(name).write_text(f"my {name}")


def state(names):
    return [(Path(name).read_bytes(), os.stat(name).st_mtime_ns, os.stat(name).st_ino) for name in names]


@contextlib.contextmanager
def another_job(real_starts):
    Path("results.db").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect("results.db")) as database:
        database.execute("create table rows (number)")
    before, names = state(USERS), set(os.listdir())
    words = [sys.executable, SCRIPTS / "repos/other_job.py"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        yield
        written = job.communicate()[0].split()
    assert (job.returncode, state(USERS)) == (0, before)
    assert [Path(name).read_text() for name in written] == written
    rows = sqlite3.connect("results.db").execute("select number from rows").fetchall()
    assert rows == [(number,) for number in range(len(written))] != []
    new = set(os.listdir()) - names - {*written, "runs", "base.jsonl"}
    assert new == ({"outputs", "starts.log"} if real_starts else set())
    assert not real_starts or Path("starts.log").read_text() == "once\n" * real_starts


def logs():
    return len(list(Path("runs").glob("*/logs/*.log")))


# The words, the exit status, and how many of the starts are the user's own whole runs.
VERBS = {
    "diff": (["diff", RUN, f"{RUN} tanh"], 1, 2),
    "finish": (["diff", "--max-steps", 2, "--finish", *[f"{RUN} always optimizer"] * 2], 0, 0),
    "replay": (["diff", "--replay", f"{RUN} always optimizer", f"{RUN} always optimizer tanh"], 1, 0),
    "equivalent": (["diff", "--equivalent", f"{RUN} always optimizer", f"{RUN} always optimizer again"], 0, 0),
    "resumed": (["diff", "--resumed", f"{RUN} optimizer saves-half", f"{RUN} optimizer resumes tanh"], 1, 2),
    "portable": (
        ["check", "--update", "--portable", "--baseline=base.jsonl", "--", *RUN.split(), "optimizer"],
        0,
        1,
    ),
    "record": (["record", "--max-steps", 2, "--finish", "--out", "runs/trace", "--", *RUN.split(), "always"], 0, 0),
    "bench": (["bench", "--max-steps", 5, "--warm-up", 1, "--rounds", 2, f"{RUN} always optimizer"], 0, 0),
}
QUICK = {("diff", "overlay"), ("finish", "copy"), ("record", "copy")}
ROWS = [(verb, isolation) for verb in VERBS for isolation in ("overlay", "copy")]
ROWS = [row if row in QUICK else slow(*row) for row in ROWS]


@pytest.mark.parametrize(("verb", "isolation"), ROWS, indirect=["isolation"])
@pytest.mark.sampled
def test_a_verb_changes_no_file(verb, isolation):
    words, status, real_starts = VERBS[verb]
    with another_job(real_starts):
        done = cli(words[0], "--shared=results.db", *words[1:], expect=status)
    assert logs() > real_starts or verb in ("record", "bench")
    assert ("in a copy of their folder" in done.stderr) == (isolation == "copy")
    if verb == "finish":
        assert json.loads(next(Path("runs").glob("*/result.json")).read_text())["coverage"]["files"] == 1
        assert [path.parent.name for path in sorted(Path("runs").glob("*/work/*/model.pt"))] == ["a-files", "b-files"]
    if verb == "record":
        assert Path("runs/trace.files/notes.txt").read_text() == "ruined"


@pytest.mark.slow
def test_check_changes_no_file(isolation):
    words = ["check", "--baseline", "base.jsonl"]
    with another_job(real_starts=2):
        cli(*words, "--update", "--", *RUN.split())
        cli(*words, "--", *RUN.split(), "tanh", expect=1)
    assert logs() > 2


@pytest.mark.slow
def test_other_commits_change_no_file(isolation):
    sound = Path("careless.py").read_text()
    git("init")
    for text in (sound, f"{sound}\n", sound.replace("0.1 *", "0.2 *")):
        Path("careless.py").write_text(text)
        git("add", "careless.py")
        git("commit", "--message", "next")
    with another_job(real_starts=0):
        cli("bisect", "--good", "HEAD~2", "--bad", "HEAD", "--", *RUN.split(), "always", expect=1)
        cli("diff", "--rev", "HEAD~1", "--max-steps", 2, "--finish", f"{RUN} always", expect=1)
    with another_job(real_starts=1):
        cli("diff", "--rev", "HEAD~1", f"{RUN} always", RUN, expect=1)


@pytest.mark.slow
@pytest.mark.network
def test_upgrade_changes_no_file(isolation):
    with another_job(real_starts=1):
        cli("upgrade", "--old", "six==1.15.0", "--new", "six==1.16.0", "--", "python", "-c", IMPORTS_SIX)


IMPORTS_SIX = """
import runpy, six, sys
sys.argv += ["always"] if six.__version__ == "1.15.0" else []
runpy.run_path("careless.py") and None
"""


@pytest.mark.parametrize(
    ("words", "real_starts"),
    [(["--max-steps", 2, f"{RUN} always hangs", RUN], 0), slow([RUN, f"{RUN} tanh hangs"], 2)],
    ids=["short", "rerun"],
)
def test_nothing_changes_or_lives_on_if_parity_is_killed(isolation, words, real_starts):
    with another_job(real_starts):
        process = launch("diff", *words, "--out", "runs/x")
        wait_for("runs/x/work/*/hanging", process)
        (stray,) = Path("runs/x/work").glob("*/hanging")
        family = [*process.children(recursive=True), psutil.Process(int(stray.read_text()))]
        process.kill()
        process.communicate()
        assert survivors(family, 60) == []
    assert list(Path("runs/x/work").glob(".*")) == []
