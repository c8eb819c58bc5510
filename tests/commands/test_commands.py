"""The command lines, with real launchers."""

import base64
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from conftest import ROOT, SCRIPTS, cli, command, launch, script, survivors, wait_for
from filelock import FileLock

from parity.commands.main import main

TORCH = "images_torch.py"
OFFLINE = ("mrpc", "--preset", "offline")


def test_the_main_command_with_no_hub():
    done = cli("mrpc", "--devices", 2, "--junit", "ci/junit.xml", module="parity.run")
    assert "IDENTICAL: 52 updates on 2 ranks" in done.stdout
    assert "2 of 2)" in done.stderr
    assert "generated from the seed (offline preset)" in done.stdout
    counts = ElementTree.parse("ci/junit.xml").getroot().attrib
    assert (float(counts.pop("time")) > 0, counts) == (True, {"tests": "1", "failures": "0", "errors": "0"})
    assert "IDENTICAL" in Path("runs/run-1/report.html").read_text()
    result = json.loads(Path("runs/run-1/result.json").read_text())
    assert result["metrics"]["lightning"] == result["metrics"]["accelerate"] != {}
    assert cli("compare", "runs/run-1/lightning", "runs/run-1/accelerate", "--json").json["verdict"] == "identical"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "unknown verb"),
        (["run", "glue"], "glue"),
        (["run", "mrpc", "--epocs", "2"], "--epocs"),
        (["run", "mrpc", "--batch_size", "0"], "--batch-size must be"),
        (["run", *OFFLINE, "--out", "."], "not an empty folder"),
        (["run", *OFFLINE, "--nnodes", "2"], "--rdzv-endpoint"),
        (["run", *OFFLINE, "--rtol", "-1"], "--rtol"),
        (["diff", "python 'a", "python"], "cannot split"),
        (["diff", "python -V && true", "python"], "not given to a shell"),
        (["diff", "no-such-program", "python"], "no such program"),
        (["diff", "python missing.py", "python"], "no such file"),
        (["record", "--out", "t"], "after --"),
        (["compare", ".", "."], "is not a trace"),
        (["compare", "kept", "kept"], "is not a trace"),
        (["check", "--baseline", "none", "--", "python"], "no baseline"),
        (["check", "--baseline", "kept", "--update", "--", "python"], "will not replace"),
        (["check", "--baseline", "b", "--seed", "1", "--", "python"], "--seed is for a workload"),
        (["check", "mrpc", "--baseline", "b", "--update"], "cannot fetch"),
        (["upgrade", "--old", "a==1"], "give one target"),
        (["upgrade", "--old", "a=1", "--", "python"], "not a requirement"),
        (["bisect", "--package", "a", "--good", "2", "--bad", "1", "--", "python"], "must be older"),
        (["diff", "--finish", "python", "python"], "--finish ends training after --max-steps"),
        (["diff", "--replay", "--no-reruns", "python", "python"], "takes no --no-reruns"),
        (["diff", "--rev", "main", "python"], "needs a git repository"),
        (["diff", "--junit", "kept", "python", "python"], "not a JUnit report"),
        (["diff", "--markdown", "train.py", "python", "python"], "takes a .md or .txt file"),
        (["diff", "--markdown", "kept/proof.md", "python", "python"], "cannot be written as a file"),
        (["record", "--transparent", "--json", "--", "python"], "takes no --json"),
        (["bench", *OFFLINE, "--rounds", "1"], "--rounds"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(capsys, words, message):
    Path("kept").write_text("mine")
    try:
        status = main(words)
    except SystemExit as stop:
        status = stop.code
    assert (status, os.listdir(), Path("kept").read_text()) == (2, ["kept"], "mine")
    assert message in capsys.readouterr().err


def test_light_commands_import_no_framework():
    trace = ROOT / "tests/fixtures/trace-1"
    code = f"""
import sys, pytest_parity, parity.commands.run, parity.api
from parity.commands.main import main
assert main(["compare", {str(trace)!r}, {str(trace)!r}]) == 0
assert not {{"torch", "transformers", "numpy"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_readme_example_is_diagnosed_and_mended(monkeypatch, tmp_path):
    words = shlex.split(re.search(r"^parity (diff 'python examples/.*)$", (ROOT / "README.md").read_text(), re.M)[1])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert cli(*words, "--json", expect=1).json["findings"][0]["cause"] == "learning-rate"
    mended = (
        (ROOT / "examples/port.py")
        .read_text()
        .replace('"scheduler": schedule', '"scheduler": schedule, "interval": "step"')
    )
    Path("mended.py").write_text(mended)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"))
    assert cli(*words[:2], "python mended.py", "--json").json["verdict"] == "identical"


@pytest.mark.thorough
def test_every_launcher_is_recorded():
    launchers = {
        "torchrun": [
            "torchrun",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            *script("two_ranks.py"),
        ],
        "lightning": ["python", *script("two_ranks.py", "lightning")],
        "forks": ["python", *script("two_ranks.py", "forks")],
    }
    for name, words in launchers.items():
        assert cli("record", "--out", name, "--json", "--", *words).json["ranks"] == 2
        assert cli("compare", "torchrun", name, "--json").json["verdict"] == "identical"
    launched = ["accelerate", "launch", "--cpu", *script("images_wrapped.py")]
    assert cli("record", "--max-steps", 3, "--json", "--", *launched).json["updates"] == 3


def test_an_environment_with_only_torch_trains_the_same_bits(monkeypatch, tmp_path):
    venv.create("lean", symlinks=True)
    packages = next(Path("lean").glob("lib/*/site-packages"))
    for name in (
        "torch",
        "typing_extensions",
        "sympy",
        "mpmath",
        "networkx",
        "jinja2",
        "markupsafe",
        "filelock",
        "fsspec",
    ):
        installed = distribution(name)
        for top in {path.parts[0] for path in installed.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(installed.locate_file(top))
    (packages / "sitecustomize.py").write_text("print('their own sitecustomize')")
    words = ["lean/bin/python", *script(TORCH)]
    subprocess.run(words, check=True, env=os.environ | {"TEST_WEIGHTS": "plain.pt"}, capture_output=True)
    monkeypatch.setenv("TEST_WEIGHTS", "recorded.pt")
    result = cli("record", "--out", "trace", "--json", "--", *words).json
    assert (result["updates"], "numpy" in result["versions"]) == (8, False)
    assert "their own sitecustomize" in Path("trace.log").read_text()
    plain, recorded = (torch.load(name, weights_only=True) for name in ("plain.pt", "recorded.pt"))
    assert all(torch.equal(plain[name], recorded[name]) for name in plain)


def test_a_trace_holds_no_example_weight_or_secret(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("TEST_SECRET", "hunter2")
    import images

    done = cli(
        "record",
        "--out",
        "trace",
        "--json",
        "--",
        "KEY=hunter2",
        "python",
        *script(TORCH, "crashes"),
        "--token=hunter2",
        expect=3,
    )
    assert "RuntimeError: no more, ***" in done.json["reason"]
    stored = b"".join(path.read_bytes() for path in Path("trace").rglob("*") if path.is_file())
    assert b'"update":3' in stored
    assert b"hunter2" not in stored
    unpacked = b"".join(map(base64.b64decode, re.findall(rb'"(?:packed|examples)":"([^"]*)"', stored)))
    assert len(unpacked) > 1000
    for values in (images.pictures(images.COUNT, 0).tensors[0], images.network().hidden.weight.detach()):
        assert not any(pair.numpy().tobytes() in unpacked for pair in values.flatten().split(2))
        assert not any(f"{value:.7f}"[:-1].encode() in stored for value in values.flatten()[:40].tolist())


def test_a_closed_output_is_never_taken_for_a_divergence():
    trace = str(ROOT / "tests/fixtures/trace-1")
    assert subprocess.run(["sh", "-c", 'python -m parity compare "$0" "$0" >&-', trace]).returncode == 0


def test_a_report_that_cannot_be_written_is_named_and_not_left_in_half():
    line = 'ulimit -f 8; python -m parity compare --out out "$0" "$0"'
    done = subprocess.run(["sh", "-c", line, str(ROOT / "tests/fixtures/trace-1")], capture_output=True, text=True)
    assert "report.html could not be written: File too large" in done.stdout
    assert not list(Path("out").glob("*report*"))


@pytest.mark.slow
def test_a_damaged_copy_of_the_recorder_is_rebuilt(monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", "cache")
    words = "record", "--json", "--", "python", *script("repos/quick.py")
    cli(*words)
    (folder,) = Path("cache/recorder").iterdir()
    (folder / "sitecustomize.py").unlink()
    (folder / "_parity/record/recorder.py").write_text("broken(")
    for compiled in folder.rglob("*.pyc"):
        compiled.write_bytes(compiled.read_bytes()[:40])
    assert cli(*words).json["updates"] == 6


def test_a_cache_that_pythonpath_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", "a:b")
    assert "Set PARITY_CACHE" in cli("record", "--", "python", *script(TORCH), expect=2).stderr


def test_two_runs_cannot_share_a_save_prefix():
    Path("models").mkdir()
    with FileLock("models/.mine.lock"):
        done = cli(*OFFLINE, "--save-prefix", "mine", module="lightning_impl", expect=2)
    assert "models/mine is in use by a run that is still going" in done.stderr


@pytest.mark.thorough
def test_a_hang_is_inconclusive():
    result = cli("record", "--timeout", 20, "--json", "--", "python", *script(TORCH, "hangs"), expect=3).json
    assert "no progress for 20 s" in result["reason"]
    assert Path(result["log"]).exists()


def test_a_crash_is_inconclusive_and_a_command_is_not_a_shell():
    done = cli(
        "diff",
        "python -c 'import sys; print(sys.argv[1]); sys.exit(7)' $(touch${IFS}sprung)",
        "python -c 1/0",
        expect=3,
    )
    assert "exited with status 7" in done.stdout
    assert "ZeroDivisionError: division by zero. Log: runs/diff-1/logs/b.log" in done.stdout
    assert Path("runs/diff-1/logs/a.log").read_text() == "$(touch${IFS}sprung)\n"
    assert not Path("sprung").exists()


@pytest.mark.slow
def test_a_diverged_run_is_ended_early():
    Path("long.py").write_text(
        "import sys, time, torch\ntorch.manual_seed(0)\nnet = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(net.parameters(), float(sys.argv[1]))\n"
        "for step in range(int(sys.argv[2])):\n"
        "    optimizer.zero_grad(); net(torch.ones(1, 2)).sum().backward(); optimizer.step(); time.sleep(0.02)"
    )
    result = cli("diff", "python long.py 0.1 5", "python long.py 0.2 1000000", "--json", expect=1).json
    assert (result["findings"][0]["cause"], "--keep-going" in result["notes"][0]) == ("learning-rate", True)


@pytest.mark.slow
def test_replay_from_the_command_line():
    commands = command(TORCH, "unseeded", "tutorial"), command(TORCH, "unseeded", "tutorial", "again")
    assert "--replay" in cli("diff", *commands, "--max-steps", 1, expect=1).stdout
    assert (
        "Left out, as a matter of seeds: another draw of the starting weights"
        in cli("diff", "--replay", *commands).stdout
    )


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("blow", ["interrupt", "kill a rank", "kill the launcher"])
def test_no_process_is_left_behind(blow):
    process = launch("run", *OFFLINE, "--epochs", 10_000, "--out", "out")
    for side in ("lightning", "accelerate"):
        wait_for(f"out/{side}/rank-0.jsonl", process)
    family = process.children(recursive=True)
    ranks = [member for member in family if process not in member.parents()[:2]]  # Below a reaper and a launcher.
    if blow == "kill a rank":
        ranks[0].kill()
    else:
        process.send_signal(signal.SIGINT if blow == "interrupt" else signal.SIGKILL)
    out, errors = process.communicate(timeout=60)
    assert (len(ranks), survivors(family), "Traceback" in errors) == (2, [], False)
    assert process.returncode == {"interrupt": 130, "kill a rank": 3, "kill the launcher": -9}[blow]
    assert bool(re.search(r"rank 0 was killed by SIGKILL.*Log: out/logs", out)) == (blow == "kill a rank")


@pytest.mark.slow
def test_a_backend_alone_with_the_original_flags_then_resumed_under_torchrun():
    flags = "--preset offline --save_prefix mine --optimizer adafactor --batch_size 8 --epochs 1 --max_checkpoints 2"
    flags += " --num_workers 0 --save_steps 2 --loss_steps 3 --learning_rate 0.01 --devices 2"
    done = cli("kgt5", *flags.split(), "--max-steps", 7, module="lightning_impl")
    assert re.search(r"update 6: mean loss \d.*\nepoch 1, update 7: hits@1", done.stderr)
    assert sorted(os.listdir("models/mine")) == ["step-00000006", "step-00000007"]
    assert "another run's checkpoints" in cli("kgt5", *flags.split(), module="lightning_impl", expect=2).stderr
    torchrun = (
        "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node=2 -m accelerate_impl"
    )
    result = cli(*torchrun.split(), "kgt5", "--resume", "mine", "--json", module="torch.distributed.run").json
    assert (result["updates"], result["metrics"]["examples"]) == (26, 61)
    assert max(os.listdir("models/mine")) == "step-00000026"


@pytest.mark.thorough
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_two_machines(devices):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{probe.getsockname()[1]}", "--devices", devices]
    nodes = [
        launch("run", *OFFLINE, *meeting, "--node-rank", rank, "--out", "shared", "--json", "--timeout", 200)
        for rank in (1, 0)
    ]
    for node in nodes:
        out, errors = node.communicate(timeout=300)
        assert node.returncode == 0, out + errors
        assert (json.loads(out)["verdict"], json.loads(out)["ranks"]) == ("identical", 2 * devices)


@pytest.mark.network
def test_the_wheel_runs_outside_the_checkout(monkeypatch):
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--out-dir", "dist", ROOT], check=True)
    wheel = next(Path("dist").glob("*.whl"))
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", "site", wheel], check=True
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    where = subprocess.run(
        [sys.executable, "-c", "import parity; print(parity.__file__)"], capture_output=True, text=True
    )
    assert Path(where.stdout).is_relative_to(Path.cwd())
    result = cli(shutil.copy(ROOT / "examples/workload.py", "."), "--devices", 2, "--json", module="parity.run").json
    assert (result["verdict"], Path(result["report"]).exists(), result["warnings"]) == ("identical", True, [])
    assert result["metrics"]["lightning"]["accuracy"] > 0.8


def test_each_start_is_counted():
    words = "python -c pass", "python -c pass"
    assert re.findall(r"\((start .*)\)", cli("diff", *words, expect=3).stderr) == ["start 1 of 2", "start 2 of 2"]
