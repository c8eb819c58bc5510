"""What an isolated start finds and what it leaves, with namespaces and without. The scripts need no torch."""

import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from conftest import survivors

from parity.errors import UsageError
from parity.launch.sides import command_side, split_command
from parity.verify.rules import Rules
from parity.verify.runner import Runner


@pytest.fixture
def runner(_isolated, tmp_path, monkeypatch):
    """In a project with a file, a folder, a link and a database, and with a folder of data beside it."""
    for folder in ("project/old/deep", "data", "out"):
        Path(folder).mkdir(parents=True)
    for name in ("project/notes.txt", "project/old/deep/model.pt", "data/rows.csv"):
        Path(name).write_text("mine")
    monkeypatch.chdir("project")
    Path("linked").symlink_to(tmp_path / "data")
    with sqlite3.connect("../data/results.db") as database:
        database.execute("create table rows as select 1")
    return Runner(tmp_path / "out", Rules(timeout=60))


def python(code):
    imports = "import os, shutil, sqlite3, subprocess, sys\nfrom pathlib import Path\n"
    return command_side(split_command([sys.executable, "-c", imports + textwrap.dedent(code)]))


def shell(line):
    return command_side(split_command(["sh", "-ec", line]))


def start(runner, side, **config):
    """What it printed."""
    name = f"start-{runner.runs}"
    recorded = runner.record(name, side, replace(runner.config, **config))
    printed = (runner.out / f"logs/{name}.log").read_text()
    assert not recorded.trace.manifest.failure, printed
    return printed


def files():
    paths = (path for folder in (".", "../data") for path in Path(folder).rglob("*"))
    return {path: (path.is_file() and path.read_bytes(), *path.lstat()[:2], path.lstat().st_mtime_ns) for path in paths}


CHANGES = """
    data = os.path.realpath("../data")
    os.truncate("notes.txt", 1)
    os.chmod("notes.txt", 0o400)
    os.rename("old", "older")
    os.makedirs("old/new")
    Path("old/new/part").write_text("new")
    os.replace("old/new/part", "older/deep/model.pt")
    os.link("older/deep/model.pt", "hard")
    Path("latest").symlink_to("hard")
    with open("linked/rows.csv", "a") as file:
        file.write(" and more")
    Path(os.environ["PARITY_OUT"], "way-back").symlink_to(data)
    Path(os.environ["PARITY_OUT"], "way-back/../data/new.txt").write_text("new")
    os.remove(os.environ["PARITY_OUT"] + "/way-back")
    print(sorted(os.listdir("linked")), file=open("/dev/stdout", "a"))
    with sqlite3.connect(f"{data}/results.db") as database:
        database.execute("insert into rows values (2)")
    print(Path("notes.txt").read_text(), Path("latest").read_text(), Path(data, "rows.csv").read_text())
    print(sorted(os.listdir()), os.listdir("old"), database.execute("select * from rows").fetchall())
    shutil.rmtree(data)
    print(os.path.exists(data), os.path.exists("linked/rows.csv"))
"""


def test_a_rerun_sees_its_own_changes_as_a_real_run_does_and_leaves_none(runner, isolation):
    before = files()
    printed = start(runner, python(CHANGES), rerun=True)
    assert files() == before
    assert list(runner.out.glob("work/*")) == []
    assert printed == start(runner, python(CHANGES))


def test_a_shell_changes_nothing_in_the_project(runner, isolation):
    before = files()
    side = shell("rm -r old; echo more >> notes.txt; mkdir new; mv notes.txt new; cat new/* linked/rows.csv")
    assert (start(runner, side, rerun=True), files()) == ("minemore\nmine", before)


def test_a_shell_outside_the_project_is_held_or_else_owned_up_to(runner, isolation):
    side = shell(f"echo more >> {os.path.abspath('../data/rows.csv')}")
    manifest = runner.record("a", side, replace(runner.config, max_steps=1)).trace.manifest
    said = "those writes were real" in " ".join(manifest.notes)
    assert Path("../data/rows.csv").read_text() == ("minemore\n" if said else "mine")
    assert said == (isolation == "copy")


def test_two_short_runs_share_a_view_and_a_rerun_finds_what_its_first_start_did(runner, isolation):
    before, line = files(), "echo *; rm -rf old; mkdir -p old; echo $0 >> old/log; cat old/log; touch"
    a, b = (shell(f"{line} {name}") for name in "ab")
    first, second = (start(runner, side, max_steps=1) for side in (a, b))
    assert (first.splitlines()[0], second.splitlines()[0]) == ("linked notes.txt old", "a linked notes.txt old")
    assert [start(runner, side, rerun=True) for side in (a, b)] == [first, second]
    assert start(runner, shell("find old; rm a"), max_steps=1).split() == ["old", "old/log"]
    assert start(runner, shell("echo * old/*"), max_steps=1) == "b linked notes.txt old old/log\n"
    assert (files(), (runner.out / "work/start-1-files/b").exists()) == (before, True)


def test_a_start_that_resumes_leaves_the_checkpoint_for_the_next(runner, isolation):
    whole = runner.record("whole", python("Path(os.environ['PARITY_OUT'], 'last.pt').write_text('3')"))
    side = python("last = Path(os.environ['PARITY_OUT'], 'last.pt'); print(last.read_text()); last.write_text('6')")
    runner.let_read(side, whole)
    assert [start(runner, side, max_steps=1), start(runner, side, rerun=True)] == ["3\n", "3\n"]


def test_a_rerun_does_not_find_the_folder_that_its_real_run_made(runner, isolation):
    side = python("os.mkdir('results'); Path('results/last.pt').write_text(os.environ.get('PARITY_RERUN', 'real'))")
    start(runner, side)
    start(runner, side, rerun=True)
    assert Path("results/last.pt").read_text() == "real"


def test_a_librarys_cache_is_kept_even_in_a_folder_that_a_rerun_would_not_find(runner, isolation, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("caches/triton"))
    side = shell('mkdir -p caches "$TRITON_CACHE_DIR"; ls "$TRITON_CACHE_DIR"; touch "$TRITON_CACHE_DIR/kernel"')
    assert [start(runner, side, rerun=rerun) for rerun in (False, True)] == ["", "kernel\n"]
    assert Path("caches/triton/kernel").exists()


@pytest.mark.parametrize("throwaway", [False, True])
def test_what_a_script_keeps_in_a_librarys_cache_feeds_no_start_unseen(runner, isolation, monkeypatch, throwaway):
    monkeypatch.setenv("HF_DATASETS_CACHE", os.path.abspath("../data"))
    side = python("kept = Path('../data/features'); kept.read_text() if kept.exists() else kept.write_text('1')")
    config = replace(runner.config, max_steps=1)
    first, second = (runner.record(name, side, config, throwaway=throwaway).trace.manifest for name in "ab")
    assert (first.leftovers, [Path(each).name for each in second.leftovers]) == ([], ["features"])


def test_a_project_inside_paritys_cache_is_isolated_too(runner, isolation, monkeypatch, tmp_path):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    before = files()
    start(runner, python("Path('notes.txt').write_text('new'); os.remove('../data/rows.csv')"), rerun=True)
    assert files() == before


def test_a_write_that_gets_past_open_changes_no_file(runner, isolation):
    before = files()
    code = f"""
        import contextlib, io
        io.FileIO("notes.txt", "w").write(b"new")
        with contextlib.suppress(PermissionError):
            io.FileIO({os.path.abspath("../data/rows.csv")!r}, "w").write(b"new")
        print(Path("notes.txt").read_text())
    """
    assert (start(runner, python(code), rerun=True), files()) == ("new\n", before)


def test_an_old_pathlib_that_was_imported_first_is_redirected(runner, isolation):
    """A setuptools editable install imports it from a .pth file."""
    olds = (shutil.which(f"python3.{minor}") for minor in (10, 9))
    old = next(
        (each for each in olds if each and not subprocess.run([each, "-V"], capture_output=True).returncode), None
    )
    if not old:
        pytest.skip("needs Python 3.9 or 3.10")
    subprocess.run([old, "-m", "venv", "--without-pip", "../venv"], check=True)
    (next(Path("../venv/lib").glob("*/site-packages")) / "first.pth").write_text("import pathlib")
    before, here = files(), Path.cwd()
    code = f"import pathlib; pathlib.Path('{here}/notes.txt').unlink(); pathlib.Path('{here}/new').write_text('')"
    start(runner, command_side(split_command([str(here.with_name("venv") / "bin/python"), "-c", code])), rerun=True)
    assert files() == before


@pytest.mark.slow
def test_an_exported_program_changes_no_file(runner, isolation):
    before, file = files(), os.path.abspath("notes.txt")
    program = "torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1),))"
    start(
        runner, python(f"import torch; torch.export.save({program}, {file!r}); torch.export.load({file!r})"), rerun=True
    )
    assert files() == before


def test_an_installed_package_is_compiled_once(runner, isolation, monkeypatch):
    (site := runner.out.with_name("site-packages")).mkdir()
    (site / "library.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(site))
    start(runner, python("import library"), rerun=True)
    assert len(list(site.glob("__pycache__/library.*.pyc"))) == 1


def test_a_view_keeps_the_user_devices_shared_memory_and_loopback(runner, isolation):
    code = """
        import multiprocessing, socket, tempfile
        from multiprocessing.shared_memory import SharedMemory
        print(os.getuid(), os.getgid(), sorted(os.listdir("/dev")), len(open("/dev/urandom", "rb").read(4)))
        memory, queue = SharedMemory(create=True, size=8), multiprocessing.Queue()
        def fill():
            same = SharedMemory(memory.name)
            same.buf[0] = 7
            queue.put("filled")
        multiprocessing.get_context("fork").Process(target=fill).start()
        print(queue.get(timeout=30), memory.buf[0], os.path.exists(f"/proc/{os.getpid()}"))
        memory.unlink()
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
            print(subprocess.check_output(["cat", "notes.txt"]))
        with tempfile.NamedTemporaryFile() as file:
            subprocess.run(["cp", "notes.txt", file.name], check=True)
            print(file.read())
    """
    assert start(runner, python(code), rerun=True) == start(runner, python(code))


@pytest.mark.parametrize("config", [{}, {"rerun": True}], ids=["real", "rerun"])
def test_nothing_outlives_a_start(runner, isolation, config):
    side = shell("""(setsid sh -c 'trap "" TERM; exec sleep 77' & echo $!); sleep 78 & echo $!""")
    pids = list(map(int, start(runner, replace(side, command=hurried(side)), **config).split()))
    assert (len(pids), survivors([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], 0)) == (2, [])


def hurried(side):
    return lambda work: replace(side.command(work), grace=0.1)


def test_a_system_that_forbids_namespaces_gets_a_copy(runner, monkeypatch):
    """As in a container: no new namespace is allowed, and no mount."""
    forbid = "for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done"
    inside = ["unshare", "-Ur", "sh", "-ec", f'{forbid}; exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("this system has no namespace in which to forbid others")
    monkeypatch.delenv("PARITY_ISOLATION", raising=False)
    words = [*inside, sys.executable, "-m", "parity", "record", "--max-steps=1", "--out", runner.out / "trace"]
    before = files()
    done = subprocess.run([*words, "--", "sh", "-c", "echo short > notes.txt"], capture_output=True, text=True)
    assert "in a copy of their folder, since overlay mounts are not to be had" in " ".join(done.stderr.split())
    assert (files(), (runner.out / "trace.files/notes.txt").read_text()) == (before, "short\n")


def test_an_unknown_kind_of_isolation_is_refused(runner, monkeypatch):
    monkeypatch.setenv("PARITY_ISOLATION", "none")
    with pytest.raises(UsageError, match="PARITY_ISOLATION must be"):
        start(runner, shell("true"), rerun=True)
