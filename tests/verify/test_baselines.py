"""Baselines, from the command line and from pytest."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import FIXTURES, cli, command, outcome, script

import parity
from parity.trace.format import decode, encode

TORCH = "images_torch.py"


def check(*changes, options=(), expect=0):
    words = ["check", "--baseline", "kept/base.jsonl", "--json", *options, "--", "python", *script(TORCH, *changes)]
    return cli(*words, expect=expect).json


def test_the_life_of_a_baseline():
    assert check(options=["--update"])["updated"]
    baseline = Path("kept/base.jsonl")
    written = baseline.read_bytes()
    assert len(written) < 8 * 1500 + 6000
    assert not check(options=["--update"])["updated"]
    assert "left as it was" in check("crashes", options=["--update"], expect=3)["reason"]
    assert baseline.read_bytes() == written

    records = list(map(decode, written.splitlines()))
    for record in records:
        record.get("versions", {}).update(torch="1.0")
        record.get("setup", {}).update(threads=64)
    baseline.write_bytes(b"".join(map(encode, records)))
    result = check("nesterov", expect=1)
    assert (result["findings"][0]["cause"], result["differences"]["versions"]["torch"][0]) == ("optimizer", "1.0")
    result = check("rounding", expect=1)
    assert result["findings"][0]["cause"] == "topology"
    assert result["notes"][0].endswith("would pass.")
    assert "threads was 64 and is now 1" in result["notes"][1]
    assert check("rounding", options=["--rtol", "1e-3"])["verdict"] == "close"


@pytest.mark.slow
def test_a_workloads_baseline_holds_both_backends():
    words = ["check", "polarity", "--preset", "offline", "--max-steps", 3, "--baseline", "base.jsonl", "--json"]
    cli(*words, "--update")
    grid = cli(*words, "--learning-rate", 0.5, expect=1).json["grid"]
    assert [(cell["name"].split()[0], cell["findings"][0]["cause"]) for cell in grid] == [
        ("lightning", "learning-rate"),
        ("accelerate", "learning-rate"),
    ]


@pytest.mark.thorough
def test_the_pytest_plugin(pytester):
    plain, changed = (json.dumps(["python", *script(TORCH, *changes)]) for changes in ((), ("no-clipping",)))
    pytester.makepyfile(f"""
        def test_baseline(parity):
            parity.assert_baseline({plain}, "base.jsonl", max_steps=2)

        def test_port(parity):
            parity.assert_same({plain}, {changed}, max_steps=2)
    """)
    missing = pytester.runpytest_subprocess("-k", "test_baseline")
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(["*no baseline*--parity-update*"])
    pytester.runpytest_subprocess("-k", "test_baseline", "--parity-update").assert_outcomes(passed=1)
    both = pytester.runpytest_subprocess()
    both.assert_outcomes(passed=1, failed=1)
    both.stdout.fnmatch_lines(["*DIVERGED at update 1 of 2: clipping*", "*Fix: *"])


def test_a_format_1_baseline_passes_and_still_finds_a_change():
    baseline = Path(shutil.copy(FIXTURES / "baseline-1-exact.jsonl", "base.jsonl"))
    result = parity.check(command("exact.py", "saves"), baseline)
    assert (result.verdict, "format 1" in result.coverage.not_covered[-1]) == ("identical", True)
    assert outcome(parity.check(command("exact.py", "halved-late"), baseline)) == ("diverged", "loss", 3)


def test_a_format_2_baseline_passes():
    result = parity.check(command("exact.py", "saves"), shutil.copy(FIXTURES / "baseline-2.jsonl", "base.jsonl"))
    assert (result.verdict, result.coverage.files) == ("identical", 1)


def test_an_unchanged_baseline_is_left_alone_without_a_loader_in_evaluation():
    updates = [parity.check(command("exact.py"), "base.jsonl", update=True).extra["updated"] for _ in range(2)]
    assert updates == [True, False]


@pytest.mark.parametrize("name", ["trace.json", "rank-0.jsonl"])
def test_only_a_baseline_is_ever_replaced(name):
    path = shutil.copytree(FIXTURES / "trace-1", Path("trace")) / name
    with pytest.raises(parity.UsageError, match="is not a baseline"):
        parity.check(command("exact.py"), path, update=True)
    assert path.read_bytes() == (FIXTURES / "trace-1" / name).read_bytes()
