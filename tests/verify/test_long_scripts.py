"""Prefixes of long scripts, scripts that crash, and scripts that only predict."""

from pathlib import Path

import pytest
from conftest import cli, command, compare, outcome

import parity
from parity.report.terminal import render

LONG, QUICK, TORCH = "repos/long.py", "repos/quick.py", "images_torch.py"


@pytest.mark.parametrize("loop", ["plain", "accelerate", "lightning", "trainer"])
def test_finish_goes_on_to_what_follows_training(traces, loop):
    first, again, other = (traces(LONG, loop, change, max_steps=3, finish=True) for change in ("a", "b", "other-test"))
    result = compare(first, again)
    assert (result.verdict, result.updates, result.coverage.examples) == ("identical", 3, 64), render(result)
    assert result.coverage.files >= 1
    assert result.coverage.not_covered[0] == "training after update 3"
    assert outcome(compare(first, other)) == ("diverged", "evaluation", 3)


def test_finish_changes_no_weight_after_its_last_update(traces):
    stopped, finished = (traces(LONG, "plain", "a", max_steps=3, finish=finish) for finish in (False, True))
    assert list(stopped.ranks[0])[-1].weights == list(finished.ranks[0])[-1].weights


@pytest.mark.parametrize("words", [(LONG, "calls-next"), ("adversarial.py",)])
def test_finish_says_when_it_could_only_stop(traces, words):
    first, again = (traces(*words, name, max_steps=3, finish=True) for name in "ab")
    assert "--finish found no loop" in compare(first, again).coverage.not_covered[0]


def test_a_crash_is_said_first_with_the_updates_that_agreed():
    done = cli("diff", command(QUICK), command(QUICK, "crashes"), expect=3)
    assert done.stdout.split("\n")[1] == "INCONCLUSIVE: quick.py crashes crashed, after 4 updates that agreed"


def test_a_prefix_of_stored_traces(traces):
    sound, changed = traces(TORCH).path, traces(TORCH, "other-decay").path
    assert outcome(parity.compare_traces(sound, changed, max_steps=5)) == ("diverged", "learning-rate", 5)
    for other in (changed, traces(TORCH, max_steps=4).path):
        result = parity.compare_traces(sound, other, max_steps=4)
        assert (result.verdict, result.updates) == ("identical", 4)
        assert "everything after update 4" in result.coverage.not_covered
    cut_short = traces(TORCH, "vanishes").path
    assert [parity.compare_traces(sound, cut_short, max_steps=n).verdict for n in (3, 4)] == [
        "identical",
        "inconclusive",
    ]


def test_check_takes_its_limit_from_the_baseline():
    assert parity.check(command(QUICK), "base.jsonl", update=True, max_steps=3).passed
    for limit, updates in ((None, 3), (2, 2)):
        result = parity.check(command(QUICK), "base.jsonl", max_steps=limit)
        assert (result.verdict, result.updates) == ("identical", updates)


@pytest.mark.thorough
def test_scripts_that_only_predict():
    sound, changed = (command("repos/only_predicts.py", name) for name in ("none", "tanh"))
    done = cli("diff", "--inference", sound, sound)
    assert "IDENTICAL: the outputs for 64 examples agree" in done.stdout
    result = parity.diff(sound, changed, inference=True)
    assert (outcome(result)[:2], result.findings[0].subject) == (("diverged", "forward"), "1"), render(result)
    assert "Each run repeats itself" in result.findings[0].evidence


def test_a_wrapper_that_replaces_pythonpath_is_named():
    Path("run.sh").write_text(f"export PYTHONPATH=src; {command(QUICK)}")
    result = parity.diff(command(QUICK), "sh run.sh")
    assert (result.verdict, result.findings, "PYTHONPATH" in result.reason) == ("inconclusive", [], True)
