"""Replay takes the seeds out, and leaves every real difference in."""

import random
import stat
from pathlib import Path

import forked
import pytest
import torch
from conftest import SCRIPTS, script, slow

from parity.compare.evidence import Who
from parity.compare.planning.epochs import Epoch, order_fault
from parity.record.intervene.distributions import same_distribution
from parity.report.terminal import render
from parity.verify.rules import ReplayOptions, Rules

TORCH, LIGHTNING = "images_torch.py", "images_lightning.py"
UNSEEDED = ("unseeded", "tutorial")


def replay(a, b, out, ranks=None, **options):
    return forked.diff(a, b, out, Rules(replay=ReplayOptions(replay=True, **options)), ranks)


def causes(result):
    return {finding.cause: finding.update for finding in result.findings}


@pytest.mark.parametrize(
    "port", [(LIGHTNING,), (LIGHTNING, "inlined"), ("images_wrapped.py", "accelerate")], ids=" ".join
)
def test_unseeded_tutorial_scripts_differ_only_by_seed(tmp_path, port):
    result = replay(script(TORCH, *UNSEEDED), script(*port, *UNSEEDED), tmp_path)
    assert (result.verdict, result.findings, result.updates) == ("identical", [], 8), render(result)
    assert {entry.cause for entry in result.about.replayed.neutralised} == {"initial-weights", "data-order", "rng"}
    assert "given the same" in render(result).splitlines()[0]
    assert not list(tmp_path.glob("tape*"))


def test_default_samplers_on_two_ranks(tmp_path):
    result = replay(script("two_ranks.py", "accelerate"), script("two_ranks.py", "lightning"), tmp_path, ranks=2)
    assert (result.verdict, result.ranks) == ("identical", 2), render(result)


@pytest.mark.thorough(after=5)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("no-clipping nesterov other-decay", {"clipping": 1, "optimizer": 1, "learning-rate": 5}),
        ("eval-mode summed-loss clip-by-hand", {"train-mode": 1, "loss": 1, "clipping": 1}),
        ("unscaled-pixels halved-gradient", {"data-content": 1, "gradient": 1}),
        ("other-activation label-smoothing other-decay", {"forward": 1, "loss": 1, "learning-rate": 5}),
        ("shifted-labels", {"data-content": 1}),
        ("other-initialiser", {"initial-weights": 1}),
        ("frozen-conv nesterov", {"trainable": 1, "optimizer": 1}),
        ("smaller-batch", {"data-order": 1}),
        ("half-the-data", {"data-order": 1}),
        ("reseeds", {"rng": 2}),
        ("no-zeroing", {"accumulation": 2}),
        ("bf16", {"precision": 1}),
        ("other-validation longer", {"evaluation": 4, "run-length": 9}),
    ],
)
def test_every_difference_is_listed_once(tmp_path, changes, expected):
    result = replay(script(TORCH, *UNSEEDED), script(TORCH, *UNSEEDED, *changes.split()), tmp_path)
    assert (result.verdict, causes(result)) == ("diverged", expected), render(result)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("again", "again", set()),
        ("no-validation-loader", "no-validation-loader", set()),
        ("lbfgs", "lbfgs", set()),
        ("again", "masks-more", {"data-content"}),
        ("again", "other-targets", {"data-content"}),
        ("again", "other-constant", {"initial-weights"}),
        ("checkpoint-1", "checkpoint-2", {"initial-weights"}),
    ],
)
def test_random_preparation_hides_nothing(tmp_path, a, b, expected):
    result = replay(script("denoising.py", "unseeded", a), script("denoising.py", "unseeded", b), tmp_path)
    assert (result.verdict, set(causes(result))) == ("diverged" if expected else "identical", expected), render(result)


def test_an_epoch_that_repeats_its_order_is_more_than_a_seed(tmp_path):
    assert causes(replay(script(TORCH, *UNSEEDED), script(TORCH, "unseeded", "stale-epoch"), tmp_path)) == {
        "data-order": 5
    }


def test_unsynced_gradients_are_not_hidden(tmp_path):
    result = replay(script("two_ranks.py", "accelerate"), script("two_ranks.py", "unwrapped"), tmp_path, ranks=2)
    assert causes(result) == {"gradient-sync": 1}, render(result)


def test_what_cannot_be_matched_is_inconclusive(tmp_path):
    result = replay(script(TORCH), script(TORCH, "wider"), tmp_path)
    assert result.verdict == "inconclusive"
    assert "parameters cannot be matched" in result.reason


@pytest.mark.parametrize(("change", "expected"), [("reversed", set()), ("rescaled", {"data-content"})])
def test_two_models_with_no_loader(tmp_path, change, expected):
    result = replay(script("adversarial.py"), script("adversarial.py", change), tmp_path)
    assert (result.passed, set(causes(result))) == (not expected, expected), render(result)


def test_the_tape_is_bounded_and_private(tmp_path):
    pair = script(TORCH, *UNSEEDED), script(TORCH, *UNSEEDED, "other-decay")
    result = replay(*pair, tmp_path / "few", replay_updates=3, keep_tape=True)
    assert (result.verdict, result.updates) == ("identical", 3)
    assert "after 3 updates" in result.about.replayed.unchecked[0]
    tape = Path(result.about.tape)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (tape, *tape.iterdir()))

    result = replay(*pair, tmp_path / "small", replay_size=2.5e-4, keep_tape=True)
    assert 0 < result.updates < 5
    assert "--replay-size" in result.about.replayed.unchecked[0]
    assert sum(path.stat().st_size for path in Path(result.about.tape).iterdir()) < 2.5e5


@pytest.mark.parametrize("size", [2, 10, 100, 5000])
def test_two_draws_differ_only_by_seed(size):
    generator = torch.Generator().manual_seed(size)
    for draw in (torch.rand, torch.randn):
        assert all(same_distribution(*draw(2, size, generator=generator)) for _ in range(200))


def test_another_distribution_is_not():
    a, b = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0))
    uniform = (torch.rand(50_000, generator=torch.Generator().manual_seed(1)) - 0.5) * 12**0.5
    assert not any(same_distribution(a, other) for other in (b * 1.2, b + 0.3, uniform, torch.zeros(5000)))


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("default-sampler", set()),
        ("default-sampler no-clipping no-weight-decay scheduler-per-epoch", {"clipping", "optimizer", "learning-rate"}),
        slow("default-sampler truncated-inputs", {"data-content"}),
        slow("stale-epoch", {"data-order"}),
        slow("default-sampler eval-mode", {"train-mode"}),
        ("default-sampler no-accumulation adam-eps", {"accumulation", "optimizer"}),
        slow("default-sampler loss-divided-twice other-validation-set", {"loss", "evaluation"}),
    ],
)
def test_the_known_ports_under_replay(tmp_path, changes, expected):
    folder, seeds = SCRIPTS / "ports", ["other-init", "same-seed-on-all-ranks", "validation-draws-rng"]
    result = replay(
        [str(folder / "reference.py")], [str(folder / "port.py"), *seeds, *changes.split()], tmp_path, ranks=2
    )
    assert (result.verdict, set(causes(result))) == ("diverged" if expected else "identical", expected), render(result)


@pytest.mark.parametrize(("change", "cause"), [("other-labels", "data-content"), ("other-half", "data-order")])
def test_labels_alone_do_not_vouch_for_packed_examples(tmp_path, change, cause):
    assert causes(replay(script("sequences.py"), script("sequences.py", change), tmp_path))[cause] == 1


def epochs(*orders):
    return [Epoch(1, 100, 5, 10, {0: list(order)}, {0: list(order)}) for order in orders]


def test_leaving_examples_out_is_harmless_only_when_it_is_random():
    rng = random.Random(0)

    def fault(a, b):
        return order_fault(epochs(*a), epochs(*b), (Who("a"), Who("b")))

    def draws(population, kept):
        return [rng.sample(population, kept) for _ in range(2)]

    assert not any(fault(draws(range(100), kept), draws(range(100), kept)) for kept in (10, 50, 96) * 100)
    assert fault(draws(range(50), 50)[:1], draws(range(50, 100), 50)[:1])
    assert fault(draws(range(100), 96), draws(range(96), 96))
