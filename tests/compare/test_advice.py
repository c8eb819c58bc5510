"""The fix follows the evidence."""

import re

import pytest
from conftest import compare, outcome, slow

from parity.report.terminal import render


@pytest.mark.parametrize(
    ("both", "change", "cause", "update", "said"),
    [
        ("", "full-size", "accumulation", 2, r"2 of 3 micro-batches. field.py \(B\) still divides the loss by 3"),
        (
            "",
            "drops",
            "data-order",
            2,
            r"\(A\) ends an epoch on a short batch of 2.*Fix: give both loaders the same drop_last",
        ),
        ("", "masks-ends", "data-content", 1, r"values of -100 in labels \d+ \d+"),
        ("", "prefixed", "initial-weights", 1, r"field.py:\d+ matched 0 .* begin with 'module.'. Fix: add or remove"),
        ("", "unfilled", "initial-weights", 1, r"buffer gains looks never to have been filled in field.py \(B\)"),
        (
            "",
            "reentrant",
            "gradient",
            1,
            r"mix.* checkpoints at \S*field.py:\d+. Fix: checkpoint with use_reentrant=False",
        ),
        ("", "clips-each", "clipping", 1, r"\(B\) clips before the update's last backward pass"),
        ("scaler", "still-scaled", "clipping", 1, r"\(B\) clips .* loss scale of 256.*unscale_"),
        ("", "slower", "learning-rate", 1, "LambdaLR schedules differ in warm_up"),
        ("", "faster-average", "weight-average", 2, "moving average, and its mix.weight differs"),
        slow("dropout", "compiled", "rng", 1, "fallback_random"),
    ],
)
def test_a_fault_from_the_field(traces, both, change, cause, update, said):
    result = compare(traces("field.py", *both.split()), traces("field.py", *both.split(), change))
    assert outcome(result) == ("diverged", cause, update), render(result)
    assert re.search(said, " ".join(render(result).split())), render(result)


def test_a_fused_optimizer_under_a_loss_scale_is_no_clipping(traces):
    assert compare(*(traces("field.py", "scaler", "no-clip", word) for word in ("", "fused"))).verdict == "identical"


def test_gradients_that_another_optimizer_left(traces):
    result = compare(traces("adversarial.py"), traces("adversarial.py", "clears-after"))
    assert outcome(result) == ("diverged", "accumulation", 3), render(result)
    assert "just before its own backward" in result.findings[0].fix
