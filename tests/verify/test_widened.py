"""What `--equivalent` sees once the rounding is taken away, and what it does where that cannot be done."""

import forked
import pytest
import torch
from conftest import outcome, slow
from test_equivalence import equivalent, said, side

from parity.report.terminal import render
from parity.verify.rules import ReplayOptions, Rules, StartOptions


def starts(folder):
    return sorted(path.parent.name for path in folder.glob("*/trace"))


def test_a_sound_pair_takes_four_starts_and_covers_the_whole_run(tmp_path):
    result = equivalent(tmp_path, "whole bf16", "whole 2 bf16")
    assert (outcome(result), result.warnings) == (("equivalent",), []), render(result)
    assert starts(tmp_path) == ["a", "a-real", "b-alone", "b-real"]
    covered, found = result.coverage, result.to_json()
    assert (covered.updates, covered.examples, covered.files, covered.metrics) == (4, 16, 1, 1)
    assert (found["comparator"], found["widened"], found["comparator_reason"]) == ("widened", True, None)
    assert found["smallest_fault_at_worst"] < 1e-8
    assert all(1e-4 < error < 0.05 for error in found["real_errors"])
    assert "widened to float64" in said(result)


@pytest.mark.thorough(after=4)
@pytest.mark.parametrize(
    ("a", "b", "cause", "update", "text"),
    [
        ("whole bf16", "whole 2 bf16 tanh", "forward", 1, "other outputs"),
        ("whole bf16", "whole bf16 narrow-positions", "precision", 1, "B gives outputs"),
        ("whole", "whole bf16-weights", "precision", 1, "In bfloat16, B loses most of each step"),
        ("whole bf16", "whole 2 bf16 tanh-in-eval", "evaluation", 4, "other outputs on the same inputs"),
        ("whole bf16 updates=12", "whole bf16 updates=12 smooths-at=11", "loss", 11, ""),
        slow("whole bf16 length=300", "whole bf16 length=300 narrow-positions", "precision", 1, "B gives outputs"),
        ("whole branch", "whole", "precision", 1, "A gives outputs"),
        ("whole", "whole overflows", "precision", 1, "B reaches NaN"),
        ("whole", "whole stays-in-train-mode", "evaluation", 4, "train mode"),
        slow("whole", "whole always-drops", "evaluation", 4, "Only B applies dropout"),
        slow("whole", "whole half-the-set", "evaluation", 4, "16 8"),
        slow("whole", "whole other-labels", "evaluation", 4, "other examples"),
        slow("whole", "whole stops-after=2", "run-length", 3, "widened to float64"),
        ("whole", "whole saves-other", "saved-weights", 4, "head.bias"),
        ("whole", "whole 2 reports-own-share", "evaluation", 4, "held_out_loss"),
        ("parts", "parts 2 stages scheduled tanh", "forward", 1, ""),
        slow("parts", "parts 2 experts experts-not-averaged", "gradient", 1, "experts"),
        slow("parts", "parts 2 sequence restarts-positions", "forward", 1, ""),
        slow("parts", "parts 4 stages experts tanh", "forward", 1, ""),
    ],
)
def test_a_fault_is_found(tmp_path, a, b, cause, update, text):
    result = equivalent(tmp_path, a, b)
    assert outcome(result) == ("diverged", cause, update), render(result)
    assert text in said(result)


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("parts saves", "parts 2 stages scheduled saves"),
        ("parts saves", "parts 2 experts saves"),
        ("parts", "parts 2 sequence"),
        ("parts", "parts 4 stages experts"),
        slow("parts 2 stages", "parts"),
        slow("parts", "parts 2 stages seed=1 order=1"),
        slow("parts", "parts 2 stages scheduled seed=1 order=1"),
        slow("parts", "parts 2 sequence seed=1 order=1"),
        slow("parts listed", "parts 2 experts listed"),
        slow("parts 2 experts interleaved", "parts"),
        slow("parts", "parts 4 data stages scheduled"),
        slow("parts", "parts 4 data sequence"),
        slow("parts 2 stages", "parts 4 data experts"),
    ],
)
def test_a_model_in_parts_is_equivalent(tmp_path, a, b):
    result = equivalent(tmp_path, a, b)
    assert (outcome(result), result.warnings) == (("equivalent",), []), render(result)
    assert result.about.sharpness.comparator == "widened"
    assert result.about.sharpness.smallest_fault_at_worst < 1e-7


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(
    ("a", "b", "verdict", "widened", "reason"),
    [
        ("whole", "whole 2 no-float64", "equivalent", False, "not implemented for 'Double'"),
        ("whole no-float64", "whole tanh", "diverged", False, "when widened, A crashed"),
        ("whole constant-by-dtype", "whole 2", "equivalent", False, "A gives other outputs when it is widened"),
        slow("whole", "whole 2 gives-up", "equivalent", False, "when widened, B ends early"),
        ("whole", "whole numpy-rates", "equivalent", True, "whole.py"),
        slow("whole branch", "whole 2 branch", "equivalent", False, "quite other outputs"),
    ],
)
def test_the_noise_floor_judges_where_widening_cannot(tmp_path, a, b, verdict, widened, reason):
    result = equivalent(tmp_path, a, b)
    found = result.to_json()
    assert (found["verdict"], found["comparator"], found["widened"]) == (verdict, "noise-floor", widened), render(
        result
    )
    assert reason in found["comparator_reason"]
    assert "noise floor judged" in said(result)


def test_a_random_evaluation_is_not_covered(tmp_path):
    result = equivalent(tmp_path, "whole random-inputs", "whole 2 random-inputs")
    assert outcome(result) == ("equivalent",), render(result)
    assert "since it draws random numbers" in said(result)


@pytest.mark.parametrize(
    ("change", "verdict"), [(torch.Tensor.bfloat16, "equivalent"), (lambda x: x * 1.001, "diverged")]
)
def test_weights_that_were_rounded_on_disk_are_no_fault(tmp_path, change, verdict):
    forked.record(side("whole")[0], tmp_path / "saved")
    state = torch.load(whole := tmp_path / "saved/work/model.pt")
    torch.save({name: change(each) for name, each in state.items()}, other := tmp_path / "other.pt")
    result = equivalent(tmp_path / "out", f"whole loads={whole}", f"whole loads={other}")
    assert result.verdict == verdict, render(result)


def test_starting_weights_that_differ_in_their_last_bits_are_no_fault(tmp_path):
    result = equivalent(tmp_path, "whole", "whole last-bits")
    assert (outcome(result), result.about.sharpness.comparator) == (("equivalent",), "widened"), render(result)


def test_finish_goes_on_to_the_evaluation(tmp_path):
    rules = Rules(replay=ReplayOptions(equivalent=True, replay_updates=2), starts=StartOptions(finish=True))
    rules.check()
    result = forked.diff(side("whole")[0], side("whole tanh-in-eval")[0], tmp_path, rules)
    assert outcome(result) == ("diverged", "evaluation", 2), render(result)


def test_the_tape_does_not_grow_with_the_model(tmp_path):
    assert equivalent(tmp_path, "parts", "parts", keep_tape=True).passed
    assert len(list(tmp_path.glob("tape-a/tensors-*-index"))) <= 2
