"""Stored traces of every cause and mode give the JSON that they gave when format 1 was released.

The archive has traces and baselines of the scripts in tests/scripts, written by commit 8a8c038.
"""

import json
import tarfile
from pathlib import Path

import pytest
from conftest import FIXTURES

import parity
from parity.compare.table import STAGES
from parity.launch.nodes import Peers
from parity.launch.sides import Side
from parity.storage import to_json
from parity.trace.reader import Trace
from parity.verify.answer import suggest
from parity.verify.duel import reference
from parity.verify.rules import ReplayOptions, Rules
from parity.verify.runner import Recorded

COMPARED, DIFFED = (
    [json.loads(line) for line in (FIXTURES / "pinned-1" / name).read_text().splitlines()]
    for name in ("compare.jsonl", "diff.jsonl")
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    with tarfile.open(FIXTURES / "pinned-1/traces.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def known_part(got, pinned):
    """`got` without the fields that later releases have added."""
    if isinstance(got, dict) and isinstance(pinned, dict) and pinned:
        return {key: known_part(got[key], pinned[key]) for key in got if key in pinned}
    if isinstance(got, list) and isinstance(pinned, list) and len(got) == len(pinned):
        return list(map(known_part, got, pinned))
    return got


def assert_pinned(result, case):
    assert known_part(json.loads(to_json(result.to_json())), case["result"]) == case["result"]


@pytest.mark.parametrize("case", COMPARED, ids=lambda case: f"{case['a']} {case['b']} {case['options'] or ''}")
def test_compare(stored, monkeypatch, case):
    monkeypatch.chdir(stored)
    assert_pinned(parity.compare_traces(f"traces/{case['a']}", f"traces/{case['b']}", **case["options"]), case)


class StoredRuns:
    """Stands in for the runner, and gives the trace that each start wrote."""

    def __init__(self, out, rules, case):
        self.out, self.rules, self.case, self.peers, self.runs = out, rules, case, Peers(), 0
        self.config = rules.config

    def record(self, name, side, config=None, **_):
        self.runs += 1
        if config and config.tape and config.tape.plan:
            assert (
                known_part(json.loads(Path(config.tape.plan).read_text()), self.case["script"]) == self.case["script"]
            )
        return Recorded(name, Trace.open(Path("traces", self.case["traces"][name])), side)


# Replay can swap batches that come from no DataLoader, which takes a start that is not in the archive.
@pytest.mark.parametrize(
    "case",
    [case for case in DIFFED if "no DataLoader" not in str(case["result"]["reason"])],
    ids=lambda case: f"{case['b']} {case['replay']}",
)
def test_diff_with_its_reruns(stored, monkeypatch, tmp_path, case):
    monkeypatch.chdir(stored)
    runner = StoredRuns(tmp_path, Rules(max_steps=case["max_steps"], replay=ReplayOptions(**case["replay"])), case)
    first, second = (Side(case[key].split()[0], case[key].split(), None) for key in "ab")
    with reference(runner, "a", first) as recorded:
        answer = recorded.against("b", second, same_script=case["a"] == case["b"])
    result = suggest(answer.result())
    result.notes = [note for note in result.notes if "--equivalent" not in note]
    assert_pinned(result, case)
    assert runner.runs == len(case["traces"])


def test_every_cause_of_format_1_is_pinned():
    pinned = {finding["cause"] for case in (*COMPARED, *DIFFED) for finding in case["result"]["findings"]}
    causes = {"nondeterminism", *(cause for stage in STAGES for cause in stage.causes)}
    assert causes - pinned == {"dropout", "leftover-files", "optimizer-state", "saved-weights", "weight-average"}
