"""Each mode, on the emulated accelerator. `make test-gpu` runs the same on a real one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import forked
import pytest
from conftest import ON_A_GPU, ROOT, cli, command, emulated_only, outcome, script, slow

from parity.launch.torchrun import gpus
from parity.verify.rules import ReplayOptions, Rules, StartOptions

MODES = {
    "": ReplayOptions(),
    "replay": ReplayOptions(replay=True),
    "equivalent": ReplayOptions(equivalent=True),
    "allow": ReplayOptions(allow=("optimizer:weight_decay",)),
}
DEVICE = os.environ.get("PARITY_TEST_DEVICE")
EMULATED = {"marks": emulated_only}


def diff(a, b, mode="", name="train.py", resumed=False, **starts):
    """A real GPU repeats itself only when it is told to. test_noise.py has the runs that do not."""
    rules = Rules(replay=MODES[mode], starts=StartOptions(deterministic=ON_A_GPU, **starts))
    sides = (script(f"device/{name}", *words.split()) for words in (a, b))
    return forked.diff(*sides, Path("out").absolute(), rules, resumed=resumed)


@pytest.mark.parametrize(
    ("a", "b", "mode", "expected"),
    [
        ("evaluate", "evaluate ahead", "", ("identical",)),
        ("", "decay=0.02", "", ("diverged", "optimizer", 1)),
        ("scaler", "scaler clip", "", ("diverged", "clipping", 1)),
        ("", "decay=0.02", "allow", ("identical",)),
        ("no-loader frozen-draw state-file", "no-loader frozen-draw state-file seed=1", "replay", ("identical",)),
        ("augment", "augment seed=1", "replay", ("identical",)),
        ("", "seed=1 lr=0.02", "replay", ("diverged", "learning-rate", 1)),
        (
            "no-loader kernel-dropout evaluate",
            "no-loader kernel-dropout evaluate window=2",
            "equivalent",
            ("equivalent",),
        ),
        ("scaler", "scaler fused", "equivalent", ("equivalent",)),
        ("host", "autocast", "equivalent", ("equivalent",)),
        ("kernel-dropout", "kernel-dropout dropout=0.2", "equivalent", ("diverged", "dropout", 1)),
        slow("", "window=2 decay=0.02", "equivalent", ("diverged", "optimizer", 1)),
        slow("resident", "resident window=2 seed=1", "equivalent", ("equivalent",)),
        slow("augment", "augment window=2", "equivalent", ("equivalent",)),
        slow("scaler fused", "scaler fused seed=1", "replay", ("identical",)),
        slow("scaler", "scaler fused smoothing=0.01", "equivalent", ("diverged", "loss", 1)),
        slow("teacher ahead", "teacher resident", "", ("identical",)),
    ],
)
def test_verdicts(a, b, mode, expected):
    result = diff(a, b, mode)
    assert outcome(result) == expected, (result.reason, result.findings)
    assert mode != "equivalent" or ON_A_GPU or result.about.sharpness.comparator == "widened"


@pytest.mark.parametrize("mode", ["", "equivalent"])
def test_the_line_of_a_fault_is_found(mode):
    result = diff("", "gelu=tanh", mode)
    assert outcome(result) == ("diverged", "forward", 1)
    assert "F.gelu(" in result.findings[0].lines[0].source


@emulated_only
@pytest.mark.parametrize(
    ("b", "expected"), [("window=2", ("equivalent",)), slow("smoothing=0.05", ("diverged", "loss", 1))]
)
def test_a_device_with_no_float64_gets_the_noise_floor(b, expected):
    result = diff("no-float64", f"no-float64 {b}", "equivalent")
    assert (outcome(result), result.about.sharpness.comparator) == (expected, "noise-floor")


@pytest.mark.parametrize(
    ("b", "mode", "expected"),
    [
        ("", "", ("identical",)),
        ("host-stream-only", "", ("diverged", "rng", 5)),
        slow("window=2", "equivalent", ("equivalent",)),
    ],
)
def test_resuming(tmp_path, b, mode, expected):
    assert outcome(diff(f"save={tmp_path}/half.pt", f"resume={tmp_path}/half.pt {b}", mode, resumed=True)) == expected


@pytest.mark.parametrize(
    ("a", "b", "mode", "verdict"),
    [
        ("", "", "", "identical"),
        ("", "by-hand", "equivalent", "equivalent"),
        ("", "by-hand tanh", "equivalent", "diverged"),
        pytest.param("no-float64", "no-float64 by-hand", "equivalent", "equivalent", **EMULATED),
        pytest.param("no-float64", "no-float64 tanh", "equivalent", "diverged", **EMULATED),
    ],
)
def test_scripts_that_only_predict(a, b, mode, verdict):
    result = diff(a, b, mode, "predict.py", inference=True)
    assert result.verdict == verdict, result.reason
    assert "tanh" not in b or "F.gelu(" in result.findings[0].lines[0].source


@pytest.mark.parametrize("device", ["gradients", pytest.param("no-float64", **EMULATED)])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_assert_equivalent(tmp_path, device, approximate):
    passed = forked.finish(forked.start(script("device/predict.py", "assert", device, approximate), tmp_path))
    log = (tmp_path / "log").read_text()
    assert (passed, "The port is not equivalent" in log) == (approximate == "none", approximate != "none"), log


@pytest.mark.slow
def test_each_verb_from_the_command_line():
    train, steady = command("device/train.py", "evaluate").split(), ["--deterministic"] * ON_A_GPU
    cli("record", *steady, "--out", "first", "--", *train)
    cli("record", *steady, "--out", "second", "--", *train, "decay=0.02")
    assert cli("compare", "first", "second", "--json", expect=1).json["findings"][0]["cause"] == "optimizer"
    cli("check", *steady, "--update", "--portable", "--baseline", "base.jsonl", "--", *train)
    assert cli("check", "--json", "--baseline", "base.jsonl", "--", *train).json["verdict"] == "identical"
    timed = cli("bench", "--json", "--rounds", "2", command("device/train.py", "epochs=5"))
    assert re.search(r'"peak_gpu_memory_bytes": \[[1-9]', json.dumps(timed.json)) or DEVICE == "mps"


@pytest.mark.skipif(DEVICE != "cuda", reason="the workloads train on CUDA or the CPU")
@pytest.mark.parametrize("options", ["", "--precision bf16", "--precision fp16 --fused --clip 0.5", "--devices 2"])
def test_the_backends_are_identical_on_cuda(options):
    if "--devices" in options and len(gpus()) < 2:
        pytest.skip("it needs two GPUs")
    words = ["mrpc", "--preset", "offline", "--accelerator", "cuda", "--max-steps", "8", *options.split()]
    assert cli("run", "--json", *words).json["verdict"] == "identical"


@emulated_only
@pytest.mark.skipif(sys.platform == "darwin", reason="its GPU cannot be hidden")
def test_make_test_gpu_says_when_there_is_none():
    done = subprocess.run([sys.executable, ROOT / "benchmarks/accelerator.py"], capture_output=True, text=True)
    assert (done.returncode, "needs a GPU" in done.stderr) == (1, True)
