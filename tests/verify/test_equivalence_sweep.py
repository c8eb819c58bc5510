"""The rule behind `--equivalent`, over many seeds: no harmless pair diverges, and a brief fault still shows."""

import itertools

import pytest
from conftest import outcome
from test_equivalence import equivalent

from parity.report.terminal import render

pytestmark = [pytest.mark.slow, pytest.mark.network]

TAGGER = [
    ("train", "train 2 other-seeds"),
    ("train", "train window=3 plain-attention fused"),
    ("train window=2", "train 2 fsdp recompute"),
    ("train", "train 2 flat orig"),
    ("train", "train 2 zero window=2"),
    ("train no-clip", "train 2 tensor-parallel no-clip"),
    ("train", "train window=2 bf16"),
    ("train masks dropout=0.1", "train 2 masks dropout=0.1 bf16"),
    ("train", "train bf16-weights"),
    ("train", "train 2 compressed"),
]
RESNET = [
    ("large resnet", "large resnet other-kernels"),
    ("large resnet", "large resnet channels-last threads=2"),
    ("large resnet", "large resnet bf16"),
    ("large resnet frozen-norms", "large 2 resnet frozen-norms"),
    ("large resnet frozen-norms", "large resnet frozen-norms window=4 other-kernels"),
    ("large resnet frozen-norms", "large 2 resnet frozen-norms fsdp"),
]
LANGUAGE = [
    ("large", "large window=2 other-kernels"),
    ("large", "large 2 fsdp"),
    ("large", "large bf16"),
    ("large", "large recompute fused threads=2"),
]


def seeded(pairs, count):
    chosen = enumerate(itertools.islice(itertools.cycle(pairs), count), 1)
    return [(f"{a} seed={seed}", f"{b} seed={seed}") for seed, (a, b) in chosen]


@pytest.mark.parametrize(("a", "b"), [*seeded(LANGUAGE, 8), *seeded(RESNET, 12), *seeded(TAGGER, 80)])
@pytest.mark.sampled(row="window=3")
def test_a_harmless_pair_passes(tmp_path, record_property, a, b):
    result = equivalent(tmp_path, a, b)
    found = result.about.sharpness
    record_property(
        "sharpness", (found.comparator, found.highest_score, found.smallest_fault_at_worst, found.real_errors)
    )
    assert result.verdict == "equivalent", render(result)
    assert result.about.sharpness.smallest_fault_at_worst < 1e-5


@pytest.mark.parametrize(
    ("words", "updates", "expected"), [("", None, ("equivalent",)), ("epsilon=1.1", 2, ("diverged", "forward", 1))]
)
def test_a_pretrained_model_under_trainer(tmp_path, words, updates, expected):
    result = equivalent(tmp_path, "pretrained", f"pretrained 2 {words}", replay_updates=updates)
    assert (outcome(result), result.updates) == (expected, updates or 20), render(result)


@pytest.mark.parametrize("seed", range(4))
def test_a_kink_that_is_crossed_twice_is_no_fault(tmp_path, seed):
    result = equivalent(tmp_path, f"kinked seed={seed}", f"kinked seed={seed} other-kernels")
    assert result.verdict == "equivalent", render(result)


@pytest.mark.parametrize(("a", "b"), [RESNET[0], LANGUAGE[0]])
def test_a_fault_in_one_update_is_found(tmp_path, a, b):
    result = equivalent(tmp_path, a, f"{b} smoothing=0.001 only-at=2")
    assert outcome(result) == ("diverged", "loss", 2), render(result)
