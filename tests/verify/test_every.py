"""--every: what it leaves unread is never taken for agreement, or for a difference."""

import json
import re
from pathlib import Path

import forked
import pytest
from conftest import cli, compare, outcome, script

import parity
from parity.commands.main import main
from parity.compare.health import inspect
from parity.compare.sketches import Tolerance
from parity.errors import UsageError
from parity.report import html, terminal
from parity.trace.baseline import write_baseline
from parity.trace.reader import Trace
from parity.trace.schema import Update
from parity.verify.rules import Rules, StartOptions

SPARSE = "sparse.py"


def said(result):
    return " ".join(terminal.render(result).split())


def read(trace):
    return [each.update for each in trace.ranks[0] if isinstance(each, Update) and not each.unread]


def test_which_updates_are_read(traces):
    assert read(traces(SPARSE, every=10)) == [1, 10, 20]
    assert read(traces(SPARSE, every=10, max_steps=13)) == [1, 10, 13]
    assert read(traces(SPARSE, "two-optimizers", every=10)) == [1, 2, 10, 11, 20, 21]


@pytest.mark.parametrize(("other", "count"), [(10, 3), (None, 3), (4, 2)])
def test_a_pass_says_what_it_read(traces, other, count):
    sides = traces(SPARSE, every=10), traces(SPARSE, every=other)
    for result in (compare(*sides), compare(*sides[::-1])):
        assert f"IDENTICAL: 25 updates on 1 rank (weights and gradients read at {count})" in said(result)
        assert f"the gradients and weights of {25 - count} updates, which --every skips" in result.coverage.not_covered
        assert (result.to_json()["updates_read"], result.warnings) == (count, [])
    assert "absent" in html.render(result)


@pytest.mark.parametrize(
    ("change", "since", "update", "cause"),
    [
        ("gradient=7", 2, 8, "forward"),
        ("gradient=10", 2, 10, "clipping"),
        ("gradient=11", 11, 12, "forward"),
        ("gradient=25", 21, 25, "optimizer"),
        ("clips=25", 21, 25, "optimizer"),
        ("buffer=12", 11, 20, "forward"),
        ("buffer=23", 21, 25, "optimizer"),
        ("rate=13", 11, 13, "learning-rate"),
    ],
)
def test_a_difference_is_placed_between_two_updates_and_given_no_fix(traces, change, since, update, cause):
    changed = traces(SPARSE, change, every=10)
    write_baseline([traces(SPARSE, every=10)], Path("baseline.jsonl"))
    for sound in (traces(SPARSE, every=10), traces(SPARSE), Trace.open(Path("baseline.jsonl"))):
        result = compare(sound, changed)
        assert (*outcome(result), result.findings[0].since) == ("diverged", cause, update, since)
        assert f"DIVERGED between updates {since - 1} and {update} of 25" in said(result)
        assert not re.search("Fix|From the same|outside the optimizer", said(result))


def test_straight_after_a_reading_the_cause_is_sure(traces):
    finding = compare(traces(SPARSE, every=10), traces(SPARSE, "rate=11", every=10)).findings[0]
    assert (finding.cause, finding.update, finding.since) == ("learning-rate", 11, None)
    assert "gradients" not in finding.agreed


def test_an_extra_draw_in_an_unread_update_is_not_blamed_on_the_model(traces):
    result = compare(traces(SPARSE, "drops", every=10), traces(SPARSE, "drops", "draws=11", every=10))
    assert outcome(result) == ("diverged", "rng", 11)


def test_a_reading_that_is_cut_short_says_that_it_did_not_see_the_last_steps(traces):
    result = parity.compare_traces(
        *(traces(SPARSE, *each, every=10).path for each in ((), ["gradient=25"])), max_steps=25
    )
    assert "and so the weights that come of update 21 onwards" in said(result)


def test_a_tolerance_holds_across_unread_updates(traces):
    sound, tolerance = traces(SPARSE, every=10), Tolerance(1e-2)
    assert compare(sound, traces(SPARSE, "gradient=7", every=10), tolerance).verdict == "close"
    assert compare(sound, traces(SPARSE, "clips=7", every=10), tolerance).verdict == "diverged"


@pytest.mark.parametrize(
    ("change", "problem"), [("nan=25", "NaN or infinity"), ("rests=25", "no weight changed"), ("rests=22", None)]
)
def test_the_end_shows_whether_the_unread_updates_trained(traces, change, problem):
    trace = traces(SPARSE, change, every=30)
    result = compare(trace, trace)
    assert result.verdict == ("inconclusive" if problem else "identical")
    assert all(problem in text if problem else text is None for text in (result.reason, inspect(trace).problem))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("clips=7", ("diverged", "clipping", 7)),
        ("gradient=25", ("diverged", "clipping", 25)),
        ("noise=7", ("inconclusive", "nondeterminism", 7)),
    ],
)
def test_diff_narrows_it_down(tmp_path, change, expected):
    result = forked.diff(script(SPARSE), script(SPARSE, change), tmp_path, Rules(every=10))
    assert (*outcome(result), result.findings[0].since, result.updates) == (*expected, None, 25)


def test_without_reruns_it_says_how_to(tmp_path):
    rules = Rules(every=10, starts=StartOptions(no_reruns=True))
    result = forked.diff(script(SPARSE), script(SPARSE, "clips=7"), tmp_path, rules)
    assert (result.findings[0].since, "leave out --no-reruns" in said(result)) == (2, True)


def test_ranks_that_agree_and_a_rank_that_does_not(traces):
    sound = traces("two_ranks.py", ranks=2, every=3)
    assert compare(traces("two_ranks.py", ranks=2), sound).verdict == "identical"
    assert compare(sound, traces("two_ranks.py", "rank-1-flips-a-bit", ranks=2, every=3)).verdict == "diverged"


def test_only_a_sparse_trace_has_the_version_that_older_releases_refuse(traces):
    for every, version in ((None, 2), (10, 3)):
        write_baseline([trace := traces(SPARSE, every=every)], Path("baseline.jsonl"))
        for path in (trace.path / "trace.json", Path("baseline.jsonl")):
            assert json.loads(path.read_text().splitlines()[0])["version"] == version


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("record --every 0 -- python", "at least 1"),
        ("record --every 5 --inference -- python", "does not go with --inference"),
        ("diff --every 5 --equivalent python python", "does not go with --equivalent"),
        ("diff --every 5 --allow learning-rate python python", "does not go with --allow"),
        ("diff --every 5 --resumed python python", "does not go with --every"),
        ("check --every 5 --baseline b --update --portable -- python", "give --every 1"),
    ],
)
def test_what_needs_every_update_refuses_it(capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_stored_sparse_traces_cannot_show_a_resume(traces):
    with pytest.raises(UsageError, match="without --every"):
        parity.compare_traces(traces(SPARSE, every=10).path, traces(SPARSE).path, resumed=True)


@pytest.mark.slow
def test_a_baseline_remembers_it():
    def check(*options, change="", expect=0):
        return cli(
            "check", "--baseline", "b", "--json", *options, "--", "python", *script(SPARSE, change), expect=expect
        )

    assert check("--update", "--every", 10).json["updates_read"] == 3
    assert check().json["updates_read"] == 3
    assert check("--update", "--every", 1).json["updated"]
    finding = check("--every", 10, change="rate=13", expect=1).json["findings"][0]
    assert (finding["cause"], finding["update"], finding["since"]) == ("learning-rate", 13, None)


@pytest.mark.slow
def test_a_baseline_of_a_run_that_does_not_repeat_needs_every_update():
    words = "--baseline", "b", "--update", "--every", 10, "--", "python", *script(SPARSE, "noise=1")
    assert "give --every 1" in cli("check", *words, expect=3).stdout
    assert not Path("b").exists()
