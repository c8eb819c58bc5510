"""A resumed run against the whole one. docs/frameworks.md has the table that the frameworks' rows measure."""

import functools
import re
import shlex

import forked
import pytest
from conftest import cli, script, slow

import parity
from parity.compare.sketches import Tolerance
from parity.report.conclusion import conclude
from parity.report.terminal import render
from parity.verify.resuming import check_rules, compare_resumed
from parity.verify.rules import ReplayOptions, Rules


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def record(folder, framework, *words):
        words = script("resumes.py", framework, folder, *words)
        return forked.record(words, tmp_path_factory.mktemp("trace"), 2 if "2" in words else None)

    @functools.cache
    def whole(both):
        folder = tmp_path_factory.mktemp("checkpoints")
        return folder, record(folder, *both.split())

    @functools.cache
    def both_runs(both, change):
        folder, first = whole(both)
        return first, record(folder, *both.split(), "resume", *change.split())

    return both_runs


def judged(runs, both, change):
    return conclude(compare_resumed(*runs(both, change), Tolerance(), None, []))


@pytest.mark.parametrize(
    "both",
    [
        "torch norm scaled averaged",
        "torch 2 sharded",
        "accelerate seedable sets-epoch skips",
        slow("accelerate 2 seedable sets-epoch skips"),
        "lightning stateful keeps-rng",
        slow("lightning 2 stateful keeps-rng"),
        "lightning at-an-epoch keeps-rng by-epochs",
        "trainer",
        slow("trainer 2"),
    ],
)
def test_an_exact_resume(runs, both):
    result, saved = judged(runs, both, ""), 8 if "at-an-epoch" in both else 6
    assert (result.verdict, result.updates, result.about.resumed_after) == ("identical", 12, saved), render(result)


ALL = "torch norm scaled averaged"


@pytest.mark.parametrize(
    ("both", "change", "causes", "said"),
    [
        (ALL, "no-model", "initial-weights", "restored none"),
        (ALL, "no-buffers", "initial-weights", "running_mean"),
        (ALL, "halved", "initial-weights", "nearest are those after update 6"),
        (ALL, "no-optimizer", "optimizer-state", "exp_avg, exp_avg_sq, step"),
        (ALL, "no-schedule", "learning-rate", "scheduler steps 7 1 .*scheduler.state_dict"),
        ("torch plateaus", "no-schedule", "learning-rate", "schedule at step 0.*only in a longer one"),
        (ALL, "no-scaler", "precision", "scaler.state_dict"),
        (ALL, "no-average", "weight-average", "6 tensors"),
        (ALL, "no-rng", "rng", "torch's stream"),
        (ALL, "no-place", "data-order", "with batch 1 of epoch 2, .* It repeats 2 batches"),
        (ALL, "no-epoch", "data-order", "with batch 3 of epoch 1, .*set_epoch"),
        (ALL, "one-more", "data-order", "skips 1 batch"),
        (
            ALL,
            "no-buffers no-optimizer no-schedule no-scaler no-average no-rng no-place",
            "initial-weights optimizer-state learning-rate precision weight-average rng data-order",
            "",
        ),
        ("torch jitters", "", "rng", "python's stream"),
        ("torch 2", "one-rng", "rng", "that rank 0 had"),
        ("torch 2 sharded", "no-optimizer", "optimizer-state", "on every rank"),
        ("accelerate", "", "data-order", "batch 1 of epoch 1.*use_seedable_sampler.*skip_first_batches"),
        ("accelerate seedable sets-epoch", "", "data-order", "repeats 2 batches.*skip_first_batches"),
        ("lightning", "", "rng data-order", "on_save_checkpoint.*StatefulDataLoader"),
        ("lightning at-an-epoch keeps-rng", "", "data-order", "begins another pass.*max_epochs"),
        ("trainer", "no-place", "rng data-order", "ignore_data_skip"),
        slow("trainer only-model", "", "optimizer-state learning-rate rng", "save_only_model"),
    ],
)
def test_all_that_was_lost_is_listed_and_nothing_else(runs, both, change, causes, said):
    result = judged(runs, both, change)
    text = " ".join(render(result).split())
    assert result.verdict == "diverged", text
    assert sorted(finding.cause for finding in result.findings) == sorted(causes.split()), text
    assert re.search(said, text), text


def test_a_schedule_whose_rates_move_alike_from_another_step_is_named(runs):
    result = judged(runs, "torch decays", "no-schedule")
    assert (result.verdict, "another step of its schedule" in str(result.coverage.not_covered)) == ("identical", True)


def test_the_final_digests_are_of_one_update(runs):
    result = conclude(compare_resumed(*runs(ALL, ""), Tolerance(), 9, []))
    whole = conclude(compare_resumed(*runs(ALL, ""), Tolerance(), None, []))
    mine, theirs = (side["weights"] for side in result.sides.values())
    assert (result.verdict, mine, mine != whole.sides["a"]["weights"]) == ("identical", theirs, True)


def test_what_a_resume_must_restore_cannot_be_allowed():
    with pytest.raises(parity.UsageError, match="takes no --allow data-order"):
        check_rules(Rules(replay=ReplayOptions(equivalent=True, allow=("data-order",))), None)


def test_a_resume_inside_a_window_is_refused(runs):
    result = judged(runs, "torch mid-window", "one-more")
    assert result.verdict == "inconclusive", render(result)
    assert "middle of an accumulation window, after 1 of 2" in result.reason


@pytest.mark.parametrize(
    ("ranks", "change", "causes"),
    [((2, 1), [], []), ((1, 2), ["no-optimizer", "no-place"], ["data-order", "optimizer-state"])],
)
def test_on_another_number_of_ranks(tmp_path, ranks, change, causes):
    whole, rules = script("resumes.py", "torch", str(tmp_path / "saved")), Rules(replay=ReplayOptions(equivalent=True))
    result = forked.diff(whole, [*whole, "resume", *change], tmp_path, rules, ranks, resumed=True)
    assert (result.passed, sorted(each.cause for each in result.findings)) == (not causes, causes), render(result)
    assert result.about.resumed_after == 6


def test_stored_traces(runs):
    whole, resumed = (trace.path for trace in runs(ALL, "no-optimizer"))
    printed = cli("compare", "--resumed", "--json", whole, resumed, expect=1).json
    assert (printed["resumed_after"], printed["findings"][0]["update"]) == (6, 7)
    assert parity.compare_traces(*(trace.path for trace in runs(ALL, "")), resumed=True).verdict == "identical"


def test_the_fixture_lets_the_second_command_read_what_the_first_wrote(parity):
    whole = shlex.join(["python", *script("resumes.py", "torch", "{out}/saved")])
    assert parity.assert_resumes(whole, f"{whole} resume").updates == 12
