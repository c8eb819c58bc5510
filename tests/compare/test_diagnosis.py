"""Each mistake gets its cause and its update, on scripts that know nothing of Parity."""

import csv

import forked
import pytest
from conftest import SCRIPTS, compare, outcome, script

from parity.compare.sketches import Tolerance
from parity.report.terminal import render
from parity.verify.rules import Rules

TORCH, LIGHTNING = "images_torch.py", "images_lightning.py"


@pytest.mark.parametrize(
    "other",
    [
        (TORCH, "again"),
        *(
            (TORCH, change)
            for change in ("workers", "peek", "zero-in-place", "checkpointing", "evaluates-with-grad", "compiled")
        ),
        (LIGHTNING,),
        (LIGHTNING, "inlined"),
        ("images_wrapped.py", "fabric"),
        ("images_wrapped.py", "accelerate"),
    ],
    ids=" ".join,
)
def test_harmless_differences_are_identical(traces, other):
    result = compare(traces(TORCH), traces(*other))
    assert outcome(result) == ("identical",), render(result)
    assert (result.updates, result.warnings) == (8, [])


@pytest.mark.parametrize(
    ("change", "cause", "update", "words"),
    [
        ("other-seed", "initial-weights", 1, "images.py:"),
        ("wider", "initial-weights", 1, "float32[40,64]"),
        ("frozen-conv", "trainable", 1, "conv.weight"),
        ("other-order", "data-order", 1, "example indices"),
        ("stale-epoch", "data-order", 5, "does not reshuffle"),
        ("smaller-batch", "data-order", 1, "other sizes"),
        ("unscaled-pixels", "data-content", 1, "same indices"),
        ("shifted-labels", "data-content", 1, "field 1"),
        ("eval-mode", "train-mode", 1, "eval mode"),
        ("forgets-train", "train-mode", 5, "model.train()"),
        ("bf16", "precision", 1, "bfloat16"),
        ("loader-draws", "rng", 5, "An evaluation ran just before"),
        ("reseeds", "rng", 1, "images_torch.py:"),
        ("other-activation", "forward", 1, "outputs differ"),
        ("norm-momentum", "forward", 1, "norm.running_"),
        ("label-smoothing", "loss", 1, "outputs agree"),
        ("summed-loss", "loss", 1, "8 times smaller"),
        ("no-zeroing", "accumulation", 2, "left over"),
        ("skips-an-update", "accumulation", 5, "backward pass"),
        ("halved-gradient", "gradient", 1, "losses agree"),
        ("no-clipping", "clipping", 1, "to norm 0.5"),
        ("clip-by-value", "clipping", 1, "to value 0.5"),
        ("clip-by-hand", "clipping", 1, "changed by hand"),
        ("schedule-per-step", "learning-rate", 2, "scheduler steps"),
        ("other-decay", "learning-rate", 5, "0.025"),
        ("nesterov", "optimizer", 1, "nesterov"),
        ("adam", "optimizer", 1, "SGD"),
        ("clamps-weights", "optimizer", 2, "outside the optimizer"),
        ("flips-a-bit", "optimizer", 8, "head.weight"),
        ("other-validation", "evaluation", 4, "other examples"),
        ("evaluates-in-train-mode", "evaluation", 4, "model.eval()"),
        ("misreports", "evaluation", 8, "accuracy"),
        ("longer", "run-length", 9, "makes 12"),
        ("no-step", "run-length", 1, "no optimizer step"),
    ],
)
def test_a_mistake_gets_its_cause(traces, change, cause, update, words):
    result = compare(traces(TORCH), traces(TORCH, change))
    assert outcome(result) == ("diverged", cause, update), render(result)
    assert words in " ".join(render(result).split())
    assert outcome(compare(traces(TORCH, change), traces(TORCH))) == outcome(result)


@pytest.mark.parametrize("layout", [(), ("inlined",)])
@pytest.mark.parametrize(
    ("change", "cause", "update"),
    [
        ("unscaled-pixels", "data-content", 1),
        ("loader-draws", "rng", 5),
        ("other-activation", "forward", 1),
        ("label-smoothing", "loss", 1),
        ("no-clipping", "clipping", 1),
        ("other-validation", "evaluation", 4),
    ],
)
def test_a_mistake_in_a_lightning_port(traces, layout, change, cause, update):
    result = compare(traces(TORCH), traces(LIGHTNING, change, *layout))
    assert outcome(result) == ("diverged", cause, update), render(result)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("again", ("identical",)),
        ("untied", ("diverged", "initial-weights", 1)),
        ("reversed", ("diverged", "data-order", 1)),
        ("rescaled", ("diverged", "data-content", 1)),
        ("other-rate", ("diverged", "learning-rate", 1)),
        ("other-betas", ("diverged", "optimizer", 2)),
    ],
)
def test_two_models_and_no_loader(traces, change, expected):
    result = compare(traces("adversarial.py"), traces("adversarial.py", change))
    assert outcome(result) == expected, render(result)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((), ("autograd-grad",), ("identical",)),
        (("lbfgs",), ("lbfgs", "again"), ("identical",)),
        ((), ("squashed",), ("diverged", "forward", 1)),
        ((), ("other-constant",), ("diverged", "initial-weights", 1)),
        ((), ("faster-average",), ("diverged", "saved-weights", 6)),
    ],
)
def test_less_usual_loops(traces, a, b, expected):
    result = compare(traces("denoising.py", *a), traces("denoising.py", *b))
    assert outcome(result) == expected, render(result)


@pytest.mark.parametrize(
    ("change", "expected", "words"),
    [
        ("forward", ("identical",), "IDENTICAL"),
        ("other-labels", ("diverged", "data-content", 1), "same indices"),
        ("drop-last", ("diverged", "data-order", 4), "drop_last"),
        ("numpy-seed", ("diverged", "rng", 1), "numpy's stream is in another state"),
    ],
)
def test_packed_sequences(traces, change, expected, words):
    result = compare(traces("sequences.py"), traces("sequences.py", change))
    assert outcome(result) == expected
    assert words in render(result)


def test_a_skipped_fp16_step_is_an_update(traces):
    first = traces("adversarial.py", "overflows")
    assert [record["update"] for record in first.ranks[0].raw() if "skipped" in record] == [1]
    result = compare(first, traces("adversarial.py", "overflows", "again"))
    assert (result.verdict, result.updates) == ("identical", 10)


def test_trainer_against_a_loop_by_hand(traces):
    assert outcome(compare(traces("language.py"), traces("language.py", "trainer"))) == ("identical",)
    result = compare(traces("language.py"), traces("language.py", "trainer", "default-schedule"))
    assert outcome(result) == ("diverged", "learning-rate", 2)
    assert "lr_scheduler_type" in result.findings[0].fix


@pytest.mark.parametrize(
    ("change", "expected", "ranks"),
    [
        ("lightning", ("identical",), None),
        ("averages-by-hand", ("identical",), None),
        ("unwrapped", ("diverged", "gradient-sync", 1), [0, 1]),
        ("same-share", ("diverged", "data-order", 1), [1]),
        ("rank-1-mislabelled", ("diverged", "data-content", 5), [1]),
        ("rank-1-flips-a-bit", ("diverged", "optimizer", 8), [1]),
    ],
)
def test_two_ranks(traces, change, expected, ranks):
    result = compare(traces("two_ranks.py", ranks=2), traces("two_ranks.py", change, ranks=2))
    assert outcome(result) == expected, render(result)
    assert [finding.ranks for finding in result.findings] == ([ranks] if ranks else [])


def test_another_number_of_ranks(traces):
    assert outcome(compare(traces("two_ranks.py", ranks=2), traces("two_ranks.py", ranks=1))) == (
        "diverged",
        "topology",
        1,
    )


@pytest.mark.parametrize(
    ("words", "ranks", "reason"),
    [
        ((TORCH, "no-step"), None, "Neither run trained"),
        ((TORCH, "zero-rate"), None, "no weight changed"),
        ((TORCH, "explodes"), None, "NaN or infinity"),
        ((TORCH, "vanishes"), None, "cut short"),
        ((TORCH, "breaks-the-recorder"), None, "update 1 onwards (the recorder failed: TypeError)"),
        (("keyed.py", "rate-for-each-unit"), None, "update 1 onwards (the recorder failed: RuntimeError)"),
        (("adversarial.py", "compiled-step"), None, "compiled function iteration (diff --equivalent"),
    ],
)
def test_what_is_never_identical(traces, words, ranks, reason):
    result = compare(traces(*words, ranks=ranks), traces(*words, "again", ranks=ranks))
    assert result.verdict == "inconclusive"
    assert reason in result.reason


def test_a_field_is_named_as_one_whatever_its_name(traces):
    (finding,) = compare(traces("keyed.py"), traces("keyed.py", "doubled")).findings
    assert "field input ids differs" in finding.evidence
    assert finding.values[0][0] == "field input ids"


@pytest.mark.parametrize(
    ("words", "ranks", "warning"),
    [
        ((TORCH, "eval-mode"), None, "dropout-in-eval-mode"),
        ((TORCH, "stale-epoch"), None, "same-order-each-epoch"),
        ((TORCH, "zero-rate"), None, "weights-never-change"),
        (("two_ranks.py", "unwrapped"), 2, "ranks-drift"),
        (("two_ranks.py", "same-share"), 2, "ranks-see-same-examples"),
    ],
)
def test_faults_that_need_no_second_run(traces, words, ranks, warning):
    result = compare(traces(words[0], ranks=ranks), traces(*words, ranks=ranks))
    assert [(found.side[-3:], found.cause) for found in result.warnings] == [("(B)", warning)]


def test_a_tolerance_allows_rounding_and_nothing_else(traces):
    loose = Tolerance(rtol=1e-3)
    assert outcome(compare(traces(TORCH), traces(TORCH, "rounding"))) == ("diverged", "forward", 1)
    assert outcome(compare(traces(TORCH), traces(TORCH, "rounding"), loose)) == ("close",)
    assert outcome(compare(traces(TORCH), traces(TORCH, "again"), loose)) == ("identical",)
    huge = Tolerance(rtol=1e3)
    for change, cause in (
        ("other-order", "data-order"),
        ("eval-mode", "train-mode"),
        ("nesterov", "optimizer"),
        ("loader-draws", "rng"),
    ):
        assert outcome(compare(traces(TORCH), traces(TORCH, change), huge))[:2] == ("diverged", cause)
    assert outcome(compare(traces(TORCH), traces(TORCH, "halved-gradient"), loose))[:2] == ("diverged", "gradient")


@pytest.mark.parametrize(
    ("change", "cause", "layer"), [("other-activation", "forward", "act"), ("halved-gradient", "gradient", "hidden")]
)
def test_the_first_layer_that_differs_is_named(tmp_path, change, cause, layer):
    result = forked.diff(script(LIGHTNING), script(TORCH, change), tmp_path, Rules())
    assert (result.findings[0].cause, result.findings[0].subject) == (cause, f"net.{layer}"), render(result)
    assert "not noise" in result.findings[0].evidence


@pytest.mark.parametrize(("a", "b"), [((), ("noisy",)), (("noisy",), ()), (("unseeded", "tutorial"),) * 2])
def test_a_run_that_does_not_repeat_is_inconclusive(tmp_path, a, b):
    result = forked.diff(script(TORCH, *a), script(TORCH, *b), tmp_path, Rules())
    assert outcome(result) == ("inconclusive", "nondeterminism", 1)


PORTS = list(csv.DictReader((SCRIPTS / "ports/cases.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.mark.parametrize("case", PORTS, ids=lambda case: f"{case['script']} {case['change']}")
def test_the_known_porting_mistakes(traces, case):
    reference, port = (
        traces(f"ports/{name}", *(case["change"].split() if name == case["script"] else ()), ranks=2)
        for name in ("reference.py", "port.py")
    )
    expected = [case[key] for key in ("verdict", "cause", "update") if case[key]]
    assert list(map(str, outcome(compare(reference, port)))) == expected
