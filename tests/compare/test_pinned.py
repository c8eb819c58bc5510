"""Stored traces of every cause and mode give the JSON that they gave when their format was released.

The archives have traces and baselines of the scripts in tests/scripts: format 1 as commit 8a8c038 wrote and judged
them, and format 2 as commit 7d1de92 did. Only the words may change: PARITY_REWORD=1 notes today's, for you to read in
the diff of reworded.jsonl.
"""

import json
import os
import shutil
import tarfile
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from conftest import FIXTURES

import parity
from parity.compare.causes import CAUSES
from parity.compare.health import inspect
from parity.compare.sketches import Tolerance
from parity.launch.nodes import Peers
from parity.launch.sides import Side
from parity.report.conclusion import warning
from parity.storage import to_json
from parity.trace.format import decode, encode
from parity.trace.reader import Trace
from parity.verify.answer import suggest
from parity.verify.measured import ByNoiseFloor
from parity.verify.reference import reference
from parity.verify.resuming import diff_resharded, diff_resumed
from parity.verify.rules import ReplayOptions, Rules, StartOptions
from parity.verify.runner import Recorded, Runner

REWORDED = Path(__file__).with_name("reworded.jsonl")
"""By test and place in its JSON: what is said today, where that is not what was released."""
WORDING = {"evidence", "fix", "notes", "reason", "unchecked", "not_covered", "values", "where", "lines"}


def cases(name):
    return list(map(json.loads, (FIXTURES / name).read_text().splitlines()))


COMPARED, DIFFED, FORMAT_2 = map(cases, ("pinned-1/compare.jsonl", "pinned-1/diff.jsonl", "pinned-2/cases.jsonl"))


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    for name in ("pinned-1", "pinned-2"):
        with tarfile.open(FIXTURES / name / "traces.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def reworded():
    known = dict(map(json.loads, REWORDED.read_text().splitlines()))
    yield known
    if os.environ.get("PARITY_REWORD"):
        REWORDED.write_text("".join(json.dumps(each) + "\n" for each in sorted(known.items()) if each[1]))


def words_that_differ(got, pinned, place=""):
    """Makes `pinned` say what `got` says, and yields those places."""
    keys = pinned if isinstance(pinned, dict) else range(len(pinned)) if isinstance(pinned, list) else ()
    for key in keys if type(got) is type(pinned) and len(got or ()) >= len(keys) > 0 else ():
        if key in WORDING and got[key] != pinned[key]:
            pinned[key] = got[key]
            yield f"{place}{key}", got[key]
        elif isinstance(pinned[key], dict | list):
            yield from words_that_differ(got[key], pinned[key], f"{place}{key}.")


@pytest.fixture
def assert_as_released(request, reworded):
    def check(got, pinned):
        got, pinned = known_part(got, pinned), json.loads(json.dumps(pinned))
        words = dict(words_that_differ(got, pinned))
        assert got == pinned
        if os.environ.get("PARITY_REWORD"):
            reworded[request.node.name] = words
        assert words == reworded.get(request.node.name, {})

    return check


@pytest.fixture(autouse=True)
def stored(archives, monkeypatch):
    monkeypatch.chdir(archives)
    monkeypatch.setattr("parity.verify.reference.Equivalence", ByNoiseFloor)  # Those releases widened nothing.
    monkeypatch.setattr("parity.verify.measured.locate_findings", lambda *_: None)  # Nor did they follow values...
    for trial in ("steadied", "with_the_other_setting"):  # ...or try their explanations.
        monkeypatch.setattr(f"parity.verify.reruns.{trial}", lambda *_: None)


def known_part(got, pinned):
    """`got` without the fields that later releases have added."""
    if isinstance(got, dict) and isinstance(pinned, dict) and pinned:
        return {key: known_part(got[key], pinned[key]) for key in got if key in pinned}
    if isinstance(got, list) and isinstance(pinned, list) and len(got) == len(pinned):
        return list(map(known_part, got, pinned))
    return got


CORRECTED = {
    ("loss", "Weights agree up to here."),
    ("optimizer", "Batches agree up to here."),
    ("optimizer", "Weights, losses and gradients agree up to here."),
    ("trainable", ""),
}
"""For these findings, those releases also said that stages agree which they had not compared."""


def assert_pinned(check, result, pinned):
    got = json.loads(to_json(result.to_json()))
    for finding, then in zip(got["findings"], pinned["findings"], strict=False):
        if (finding["cause"], finding["agreed"]) in CORRECTED and len(finding["agreed"]) < len(then["agreed"]):
            then["agreed"] = finding["agreed"]
    if got.get("unchecked"):  # Those releases replaced each rank's random state without a word.
        got["unchecked"] = [what for what in got["unchecked"] if not what.endswith("draw the same random numbers")]
    check(got, pinned)


def final_digest(name):
    return inspect(Trace.open(Path("traces", name))).run.first.end.weights.digest


def with_real_digests(case):
    """Those releases showed the final digests of runs that were on a tape, or had their dropout switched off."""
    sides, traces = case["result"]["sides"], case["traces"]
    if "b-alone" in traces and case["replay"].get("equivalent"):
        sides["a"]["weights"] = sides["b"]["weights"] = None
    elif "b-alone" in traces:
        sides["b"]["weights"] = final_digest(traces["b-alone"])
    return case["result"]


class StoredRuns:
    """Stands in for the runner, and gives what each start wrote."""

    def __init__(self, out, rules, case):
        self.out, self.rules, self.case, self.peers, self.runs = out, rules, case, Peers(), 0
        self.config = rules.config

    rerun = Runner.rerun

    def let_read(self, side, earlier):
        pass

    def record(self, name, side, config=None, **_):
        if "-noise-" in name:  # The archive has no start that measures noise. One that fails adds nothing.
            first = Trace.open(Path("traces", self.case["traces"][name.partition("-noise-")[0]]))
            return Recorded(name, replace(first, ranks={}).amended(status="failed", failure="failed"), side)
        self.runs += 1
        folder, config = Path("traces", self.case["traces"][name]), config or self.config
        if config.tape and config.tape.plan and (plan := self.case.get("script")):
            assert known_part(json.loads(Path(config.tape.plan).read_text()), plan) == plan
        wanted = {"measures": config.measures, "operations": config.operations and config.operations.folder}
        for kind, target in wanted.items():
            if target and (folder / kind).exists():
                shutil.copytree(folder / kind, target, dirs_exist_ok=True)
        return Recorded(name, Trace.open(folder), side)


def locate_only_what_is_stored(monkeypatch, case):
    """Those releases looked for the lines of fewer findings."""
    if not any(Path("traces", name, "operations").exists() for name in case["traces"].values()):
        monkeypatch.setattr("parity.verify.reruns.can_be_located", lambda _: False)


@pytest.mark.parametrize("case", COMPARED, ids=lambda case: f"{case['a']} {case['b']} {case['options'] or ''}")
def test_compare(assert_as_released, case):
    result = parity.compare_traces(f"traces/{case['a']}", f"traces/{case['b']}", **case["options"])
    assert_pinned(assert_as_released, result, case["result"])


# Replay can swap batches that come from no DataLoader, which takes a start that is not in the archive.
@pytest.mark.parametrize(
    "case",
    [case for case in DIFFED if "no DataLoader" not in str(case["result"]["reason"])],
    ids=lambda case: f"{case['b']} {case['replay']}",
)
def test_diff_with_its_reruns(assert_as_released, monkeypatch, tmp_path, case):
    locate_only_what_is_stored(monkeypatch, case)
    runner = StoredRuns(tmp_path, Rules(max_steps=case["max_steps"], replay=ReplayOptions(**case["replay"])), case)
    first, second = (Side(case[key].split()[0], case[key].split(), None) for key in "ab")
    with reference(runner, "a", first) as recorded:
        answer = recorded.against("b", second, same_script=case["a"] == case["b"])
    result = suggest(answer.result())
    result.notes = [note for note in result.notes if "--equivalent" not in note]
    assert_pinned(assert_as_released, result, with_real_digests(case))
    assert runner.runs == len(case["traces"])


def of_format_2(kind):
    chosen = [case for case in FORMAT_2 if case["kind"] == kind]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["about"] or case["trace"])


@of_format_2("compare")
def test_compare_in_format_2(assert_as_released, case):
    test_compare(assert_as_released, case)


def thinned(name, target):
    """As --every would have recorded it, with no update read but each optimizer's first."""
    shutil.copytree(Path("traces", name), target)
    for file in target.glob("rank-*.jsonl"):
        records, stepped = list(map(decode, file.read_bytes().splitlines())), set()
        for update in (record for record in records if record["kind"] == "update"):
            update["unread"] = update["optimizer"]["number"] in stepped
            stepped.add(update["optimizer"]["number"])
        file.write_bytes(b"".join(map(encode, records)))
    return target


@pytest.mark.slow
def test_every_hides_no_real_difference_and_makes_none(tmp_path):
    plain = [case for case in FORMAT_2 if case["kind"] == "compare" and not case["options"].get("resumed")]
    plain = [case for case in COMPARED + plain if all(Path("traces", case[key]).is_dir() for key in "ab")]
    changed = []
    for number, case in enumerate(plain):
        sides = (thinned(case[key], tmp_path / f"{number}{key}") for key in "ab")
        if (verdict := parity.compare_traces(*sides, **case["options"]).verdict) != case["result"]["verdict"]:
            changed.append((case["b"], verdict))
    # That one is a trace with one gradient's digest edited, from which nothing follows.
    assert (len(plain), changed) == (196, [("e10a686e", "identical")])


@of_format_2("record")
def test_warnings_in_format_2(assert_as_released, case):
    warnings = inspect(Trace.open(Path("traces", case["trace"]))).warnings
    assert_as_released([asdict(warning(each)) for each in warnings], case["result"]["warnings"])


@of_format_2("diff")
def test_diff_in_format_2(assert_as_released, monkeypatch, tmp_path, case):
    locate_only_what_is_stored(monkeypatch, case)
    replay = ReplayOptions(**case["replay"] | {"allow": tuple(case["replay"].get("allow", ()))})
    options = {"max_steps": case["max_steps"], "replay": replay, "starts": StartOptions(**case["starts"])}
    runner = StoredRuns(tmp_path, Rules(tolerance=Tolerance(**case["tolerance"]), **options), case)
    first, second = (Side(label, [label], None) for label in case["labels"])
    if case["resumed"]:
        result = (diff_resharded if replay.equivalent else diff_resumed)(first, second, runner)
    else:
        with reference(runner, "a", first) as recorded:
            result = suggest(recorded.against("b", second, same_script=case["same_script"]).result())
    assert_pinned(assert_as_released, result, with_real_digests(case))


def causes_in(pinned):
    return {
        each["cause"] for case in pinned for kind in ("findings", "warnings") for each in case["result"].get(kind, ())
    }


def test_every_cause_is_pinned():
    released = causes_in(FORMAT_2)
    since = {"dropout", "leftover-files", "optimizer-state", "saved-weights", "weight-average"}
    assert (len(released), released <= CAUSES.keys()) == (35, True)
    assert {cause for cause in released if not CAUSES[cause].warning} - causes_in([*COMPARED, *DIFFED]) == since
