"""Real differences that must not pass, and sound scripts that must."""

import csv
import re
from pathlib import Path

import forked
import pytest
from conftest import SCRIPTS, compare, outcome, script

from parity.compare.sketches import Tolerance
from parity.report.terminal import render
from parity.trace.baseline import write_baseline
from parity.trace.reader import Trace
from parity.verify.rules import ReplayOptions, Rules

CASES = list(csv.DictReader((SCRIPTS / "blind_spots/cases.tsv").read_text().splitlines(), delimiter="\t", restval=""))
MORE = "blind_spots/more.py"
LOOSE = Tolerance(rtol=1e-3)


def said(result):
    return " ".join(render(result).split())


def both(traces, words, change):
    return traces(MORE, *words.split()), traces(MORE, *words.split(), *change.split())


def as_baseline(trace):
    write_baseline([trace], Path("baseline.jsonl"))
    return Trace.open(Path("baseline.jsonl"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['b'][7:]} {case['options']}")
def test_the_known_blind_spots(tmp_path, case):
    a, b = (script(f"blind_spots/{name}", *rest) for _, name, *rest in (case[side].split() for side in "ab"))
    rtol = float(case["options"].split()[1]) if "--rtol" in case["options"] else None
    rules = Rules(tolerance=Tolerance(rtol), replay=ReplayOptions("--replay" in case["options"]))
    result = forked.diff(a, b, tmp_path, rules)
    for key, value in zip(("verdict", "cause", "update"), outcome(result), strict=False):
        assert case[key] in ("", str(value)), render(result)
    assert re.search(case["says"], said(result))


@pytest.mark.parametrize(
    ("words", "change", "cause", "update", "text"),
    [
        *(
            ("saves", f"bug {form}", "saved-weights", 12, "2.bias differs")
            for form in ("", "safetensors", "wrapped", "deep", "module", "buffer")
        ),
        *((f"saves {form}", "bug", "saved-weights", 12, "2.bias differs") for form in ("private", "scripted", "numpy")),
        ("swapped-in-file renamed", "bug", "saved-weights", 12, "both.pt: 8 of 8 tensors"),
        ("moved-checkpoints", "bug", "saved-weights", 12, "in best.pt"),
        ("moved-checkpoints linked", "bug", "saved-weights", 12, "in best.pt"),
        ("saves", "half", "saved-weights", 12, "and float16"),
        ("swapped-in-file", "bug", "saved-weights", 12, "both.pt: 8 of 8 tensors"),
        ("best-checkpoint", "bug", "saved-weights", 12, "last writes it after update 9"),
        ("optimizer-state", "bug", "optimizer-state", 12, "exp_avg for 0.weight"),
        ("optimizer-state", "loaded", "optimizer-state", 1, "no state yet"),
        *((f"decides {form}", "bug", "evaluation", 12, "output") for form in ("text", "numpy", "ragged", "figure")),
        ("decides text", "bug small-batches", "evaluation", 12, "output differs"),
        ("decides heads", "bug", "evaluation", 12, "differs"),
        ("decides flipped", "bug", "evaluation", 12, "for other examples"),
        ("decides flat", "bug", "evaluation", 12, "for other examples"),
        ("quantised", "bug", "evaluation", 12, "outputs differ"),
        ("frozen-graph", "bug", "evaluation", 12, "outputs differ"),
        ("mapped", "bug", "evaluation", 12, "other examples"),
        ("zero-shot", "bug", "evaluation", 12, "before the first update"),
        ("saliency", "bug", "evaluation", 12, "1 backward pass with no step"),
        ("pooled", "bug", "evaluation", 12, "on other threads"),
        ("by-hand", "bug", "optimizer", 6, "the step leaves"),
        ("by-hand grad", "bug", "optimizer", 6, "the step leaves"),
        ("functional", "bug", "optimizer", 3, "the step leaves"),
        ("functional meta", "bug", "optimizer", 3, "the step leaves"),
        ("no-modules", "bug", "optimizer", 3, "the step leaves"),
        ("inside-backward", "bug", "learning-rate", 1, ".bias is 0.01"),
        ("long-window", "bug", "data-content", 1, "The first 4,096 micro-batches agree"),
        ("scaled", "bug", "precision", 1, "scale is 65536"),
        ("sweep", "bug", "learning-rate", 13, "update 1 of training 2"),
    ],
)
def test_a_difference_is_found(traces, words, change, cause, update, text):
    sound, changed = both(traces, words, change)
    result = compare(sound, changed)
    assert outcome(result) == ("diverged", cause, update), render(result)
    assert text in said(result)
    assert outcome(compare(changed, sound)) == outcome(compare(as_baseline(sound), changed)) == outcome(result)
    again = compare(*both(traces, words, "again"))
    assert again.verdict == "identical", render(again)


@pytest.mark.parametrize(
    ("words", "change", "covered"),
    [
        *(("saves", form, "1 saved file") for form in ("safetensors", "deep", "module", "buffer")),
        ("saves", "wrapped", "only more.py (B) saves in epoch=1.ckpt, such as best; the names in model.pt, such as"),
        ("saves", "twice", "1 saved file"),
        ("saves epoch", "again", "what differs in model.pt and is no tensor: epoch"),
        ("moved-checkpoints", "pruned", "5.pt, which only more.py (A) keeps"),
        ("saves", "nothing", "0 saved files. Not covered: model.pt, which only more.py (A) saves."),
        ("decides text", "again", "12 updates of 4 tensors, 64 evaluated examples"),
        ("by-hand", "optimizer", "6 updates of 4 tensors"),
        ("by-hand", "grad", "6 updates of 4 tensors"),
        ("inside-backward", "ordinary", "12 updates of 4 tensors"),
        ("functional", "again", "and any step made from them"),
        ("counts-flops", "again", "the evaluation's labels"),
        ("failed-step", "again", "12 updates"),
        ("trains-on-a-thread", "again", "12 updates of 4 tensors, 64 evaluated examples"),
    ],
)
def test_a_pass_says_what_it_covers(traces, words, change, covered):
    result = compare(*both(traces, words, change))
    assert result.verdict == "identical", render(result)
    assert covered in said(result)
    assert result.to_json()["coverage"]["updates"] == result.updates


def test_nothing_unseen_is_said_to_agree(traces):
    assert compare(*both(traces, "long-window", "bug")).findings[0].agreed == ""


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("words", "change", "expected"),
    [
        ("attention", "rounded", ("close",)),
        ("attention", "rounded bug", ("diverged", "optimizer", 1)),
        ("small-saved", "bug", ("diverged", "saved-weights", 12)),
        ("decides masked", "rounded", ("close",)),
        ("decides masked", "bug", ("diverged", "evaluation", 12)),
        ("decides large", "bug", ("diverged", "evaluation", 12)),
        ("decides flipped", "bug small-batches", ("diverged", "evaluation", 12)),
    ],
)
def test_tolerances(traces, words, change, expected, stored):
    sound, changed = both(traces, words, change)
    if stored and "attention" in words and "bug" in change:
        expected = expected[:1]  # A baseline has one step for all tensors together, so it may take longer to show.
    result = compare(as_baseline(sound) if stored else sound, changed, LOOSE)
    assert outcome(result)[: len(expected)] == expected, render(result)


@pytest.mark.parametrize(
    ("case", "change", "rtol", "expected"),
    [
        ("large-mask", "bug", 1e-4, ("diverged", "forward", 1)),
        ("small-steps", "bug", 1e-2, ("diverged", "optimizer", 1)),
        ("infinite-mask", "reordered", 1e-3, ("close",)),
        ("swapped-twins", "bug", None, ("diverged", "gradient", 1)),
    ],
)
def test_a_baseline_hides_no_more_than_a_trace(traces, case, change, rtol, expected):
    sound, changed = traces("blind_spots/train.py", case), traces("blind_spots/train.py", case, change)
    result = compare(as_baseline(sound), changed, Tolerance(rtol))
    assert outcome(result) == expected, render(result)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("unseeded", "weight-average"),
        ("pretrained", "initial-weights"),
        ("pretrained frozen", "initial-weights"),
        ("rare-draws", "data-order"),
    ],
)
def test_replay_excuses_only_luck(tmp_path, words, cause):
    sound, rules = script(MORE, *words.split()), Rules(replay=ReplayOptions(replay=True))
    result = forked.diff(sound, [*sound, "again"], tmp_path / "sound", rules)
    assert result.verdict == "identical", render(result)
    result = forked.diff(sound, [*sound, "bug"], tmp_path / "bug", rules)
    assert outcome(result)[:2] == ("diverged", cause), render(result)


def test_a_signal_handlers_exception_is_the_scripts(traces):
    trace = traces(MORE, "alarm")
    assert list(trace.ranks[0])[-1].blind == []


def test_a_scaled_loss_is_stored_as_the_script_computed_it(traces):
    scaled, plain = (
        next(r for r in traces(MORE, case).ranks[0].raw() if "micro" in r) for case in ("scaled", "by-hand")
    )
    assert scaled["micro"][0]["loss"]["value"] == plain["micro"][0]["loss"]["value"]


def test_trainings_in_one_process_are_told_apart(traces):
    result = compare(*both(traces, "sweep", "again"))
    assert (result.sides["a"]["trainings"], result.warnings) == ([1, 13], [])


@pytest.mark.parametrize("times", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_a_second_thread_disturbs_nothing(traces, times):
    first, *others = (traces("blind_spots/train.py", "background-thread", str(n)) for n in range(times + 1))
    assert [compare(first, other).verdict for other in others] == ["identical"] * times


@pytest.mark.parametrize(
    ("kind", "options"), [("module", {}), ("list", {"max_steps": 6}), ("decays list", {"every": 5})]
)
def test_a_moving_average_that_is_never_used_is_compared(traces, kind, options):
    sound, changed = (traces("averaged.py", *f"{kind}={decay}".split(), **options) for decay in (0.9, 0.5))
    for first in (sound, as_baseline(sound)):
        assert outcome(compare(first, changed))[:2] == ("diverged", "weight-average")
        assert compare(first, changed, LOOSE).verdict == "diverged"
        assert not any("copies" in each for each in compare(first, sound).coverage.not_covered)


def test_a_moving_average_that_only_one_run_keeps_is_named(traces):
    result = compare(traces("averaged.py"), traces("averaged.py", "list=0.9"))
    assert result.verdict == "identical"
    assert "such as a moving average, that only one run shows" in said(result)


def test_a_moving_average_that_lies_far_from_the_weights_is_named_if_it_differs(traces):
    sound, changed = (traces("averaged.py", "from-zero", f"list={decay}") for decay in (0.99, 0.999))
    for first in (sound, as_baseline(sound)):
        assert "tensors of the weights' shapes that differ at exit" in said(compare(first, changed))
        assert compare(first, sound).coverage.not_covered == []


def test_a_sharded_moving_average_is_compared(traces):
    sound, changed = (traces("two_ranks.py", "sharded", average, ranks=2) for average in ("average", "quick-average"))
    assert outcome(compare(sound, changed))[:2] == ("diverged", "weight-average")


def test_casts_of_the_first_and_last_weights_are_no_copies(traces):
    assert compare(traces("averaged.py"), traces("averaged.py", "leftovers")).coverage.not_covered == []


@pytest.mark.parametrize("words", [("two-optimizers",), ("two-optimizers", "clamps")])
def test_weights_that_are_edited_after_another_optimizers_step(traces, words):
    sound, changed = traces("sparse.py", *words), traces("sparse.py", *words, "shrinks=7")
    for first in (sound, as_baseline(sound)):
        assert outcome(result := compare(first, changed)) == ("diverged", "optimizer", 8)
        assert "outside the optimizer" in said(result)
