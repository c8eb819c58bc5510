"""Baselines, from the command line and from pytest."""

import json
from pathlib import Path

from conftest import cli, script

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
    assert "threads was 64 and is now 1" in result["notes"][0]
    assert "--rtol" in result["notes"][0]
    assert check("rounding", options=["--rtol", "1e-3"])["verdict"] == "close"


def test_a_workloads_baseline_holds_both_backends():
    words = ["check", "polarity", "--preset", "offline", "--max-steps", 3, "--baseline", "base.jsonl", "--json"]
    cli(*words, "--update")
    grid = cli(*words, "--learning-rate", 0.5, expect=1).json["grid"]
    assert [(cell["name"].split()[0], cell["findings"][0]["cause"]) for cell in grid] == [
        ("lightning", "learning-rate"),
        ("accelerate", "learning-rate"),
    ]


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
