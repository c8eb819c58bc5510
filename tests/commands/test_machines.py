"""Machines and installs that are unlike this one."""

import http.server
import os
import shlex
import shutil
import stat
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import pytest
from conftest import ROOT, cli, script

import parity
from parity.commands.main import main
from parity.errors import UsageError
from parity.launch import torchrun
from parity.storage import atomically
from parity.trace.reader import Trace
from parity.workloads import registry
from parity.workloads.options import cores


@pytest.mark.parametrize(("count", "ranks", "expected"), [(0, 2, "cpu"), (1, 2, "cpu"), (1, 1, "cuda"), (8, 2, "cuda")])
def test_the_default_accelerator_always_fits(monkeypatch, count, ranks, expected):
    monkeypatch.setattr(torchrun, "gpus", lambda: ["H100"] * count)
    assert torchrun.choose_accelerator(None, ranks) == expected
    with pytest.raises(UsageError, match=f"torch sees {count}"):
        torchrun.choose_accelerator("cuda", 9)


def test_both_sides_keep_the_users_gpus(monkeypatch):
    monkeypatch.setattr(torchrun, "gpus", lambda: ["NVIDIA GeForce RTX 4090"] * 2)
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")
    assert torchrun.device_settings("cuda") == {"NCCL_P2P_DISABLE": "1"}
    assert torchrun.device_settings("cpu") == {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"job/step/cpu.max": "max 100000", "job/cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "5000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_limits_the_cores(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in (files | {"own": "0::/job/step\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert cores(tmp_path, tmp_path / "own") == limit


@pytest.mark.thorough
def test_an_inherited_rank_is_not_ours(monkeypatch):
    job = {"RANK": 3, "WORLD_SIZE": 8, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "SLURM_PROCID": 3}
    for name, value in (job | {"SLURM_NTASKS": 8, "SLURM_JOB_NAME": "job", "SLURM_LOCALID": 3}).items():
        monkeypatch.setenv(name, str(value))
    assert cli("compare", "none", "none", "--json", expect=2).json["error"]
    assert cli("record", "--json", "--", "python", *script("images_torch.py")).json["ranks"] == 1
    cli("polarity", "--preset", "offline", "--devices", 1, "--max-steps", 2, module="lightning_impl")


def test_windows_is_refused_plainly(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main(["diff", "a", "b"]) == 2
    assert "WSL" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Windows"):
        parity.__getattr__("diff")


def test_a_users_own_parity_module_does_not_break_their_pytest(pytester):
    pytester.makepyfile(
        parity="ODD = 1",
        test_own="import parity\ndef test(): assert parity.ODD\ndef test_ours(parity): parity.assert_same('a', 'b')",
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*parity.py hides the package*"])


def test_saved_weights_follow_the_umask():
    import torch
    from safetensors.torch import save_file

    before = os.umask(0o027)
    try:
        with atomically(Path("saved")) as scratch:
            scratch.mkdir()
            save_file({"a": torch.ones(1)}, scratch / "model.safetensors")
    finally:
        os.umask(before)
    assert stat.S_IMODE(Path("saved/model.safetensors").stat().st_mode) == 0o640


def test_reading_ranks_holds_no_file_open(traces):
    trace = Trace.open(traces("two_ranks.py", ranks=2).path)
    before = len(os.listdir("/dev/fd"))
    readers = [part.raw() for part in trace.ranks.values()]
    assert all(map(next, readers))
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize(("status", "reason"), [(429, "429, which asks for fewer requests"), (503, "answered 503")])
def test_a_failing_hub_is_tried_again_and_its_answer_told(status, reason):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        def log_message(self, *args):
            pass

    code = """
from parity.workloads.text import sources
sources._WAITS = (0, 0)
sources.fetch_model("some/model", True)
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        said = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stderr
        server.shutdown()
    assert said.count("Trying again") == 2
    assert reason in said.splitlines()[-1]


def make(*words):
    shutil.copy(ROOT / "Makefile", ".")
    for name in ("pyproject.toml", "constraints.txt"):
        Path(name).exists() or Path(name).touch()
    return subprocess.run(["make", *words, ".venv/.ready"], capture_output=True, text=True)


def test_make_refuses_an_old_python_and_rebuilds_a_broken_venv():
    assert "needs Python 3.11 or later" in make("PYTHON=false").stderr
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/.ready").touch()
    assert "venv --clear" in make("--dry-run").stdout
    Path(".venv/bin/python").symlink_to(sys.executable)
    assert "venv --clear" not in make("--dry-run").stdout


def test_the_tool_alone_asks_for_the_same_versions():
    whole, tool = (
        tomllib.loads((ROOT / name).read_text())["project"] for name in ("pyproject.toml", "tool/pyproject.toml")
    )
    assert set(tool.pop("dependencies")) < set(whole["dependencies"])
    assert tool.items() <= whole.items()


@pytest.mark.network
def test_the_tool_alone_diffs_scripts_of_another_environment():
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, "alone"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", "alone", ROOT / "tool"], check=True)
    alone = {"python": "alone/bin/python"}
    assert not any(Path("alone").glob("lib/*/site-packages/torch"))
    sides = [shlex.join([sys.executable, str(ROOT / "examples" / name)]) for name in ("original.py", "port.py")]
    assert cli("diff", *sides, "--json", expect=1, **alone).json["findings"][0]["cause"] == "learning-rate"
    command = ["--max-steps", 2, "--", *shlex.split(sides[0])]
    cli("record", "--out", "trace", *command, **alone)
    cli("check", "--baseline", "base.jsonl", "--update", *command, **alone)
    assert cli("compare", "base.jsonl", "trace", "--json", **alone).json["verdict"] == "identical"
    for words in (
        ["run", "mrpc"],
        ["bench", "mrpc"],
        ["upgrade", "--old", "a==1", "mrpc"],
        ["run", ROOT / "examples/workload.py"],
    ):
        assert ", ".join(registry._FRAMEWORKS) in cli(*words, expect=2, **alone).stderr
