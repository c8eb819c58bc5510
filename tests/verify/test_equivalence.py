"""`--equivalent`, on real ranks."""

import os
import sys
from pathlib import Path

import forked
import pytest
from conftest import ROOT, cli, command, compare, outcome, script, slow

import parity
from parity.compare.comparators import Observed, Score, ScoredUpdate, Scores
from parity.compare.noise_floor import NoiseFloor
from parity.packages.environments import build_environment
from parity.report.terminal import render
from parity.verify.answer import suggest
from parity.verify.rules import ReplayOptions, Rules


def side(words):
    """A script's name and its words, where a leading number is that of its ranks."""
    name, *rest = words.split()
    ranks = int(rest.pop(0)) if rest and rest[0].isdigit() else None
    return script(f"layouts/{name}.py", *rest), ranks


def equivalent(folder, a, b, **options):
    (first, mine), (second, theirs) = side(a), side(b)
    return forked.diff(first, second, folder, Rules(replay=ReplayOptions(equivalent=True, **options)), (mine, theirs))


def on_ranks(count, name, *words):
    return " ".join([f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node {count}", *script(name, *words)])


def said(result):
    return " ".join(render(result).split())


@pytest.mark.thorough(after=3)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("train", "train window=3 other-seeds"),
        slow("train window=2", "train 3 fixed-width"),
        slow("train 2", "train other-seeds"),
        ("train", "train 2 fsdp window=2 recompute evaluates other-seeds"),
        slow("train 2 fsdp", "train 2 flat"),
        ("train 2 flat orig evaluates", "train window=2"),
        slow("train", "train 4 fsdp"),
        slow("train", "train 2 fsdp unshards"),
        ("train no-clip", "train 2 tensor-parallel no-clip"),
        slow("train", "train 2 zero"),
        slow("train no-clip", "train 2 sums-by-hand no-clip"),
        slow("train", "train 2 compressed"),
        ("train dropout=0.1", "train dropout=0.1 plain-attention fused"),
        slow("train dropout=0.1", "train dropout=0.1 compiled window=2"),
        slow("train dropout=0.1", "train dropout=0.1 compiled-step window=2"),
        ("train", "train 2 bf16"),
        slow("train", "train bf16-weights"),
        slow("train masks", "train 2 masks"),
        slow("train stream", "train 2 stream"),
        ("train", "train masters"),
        slow("train masters", "train masters window=2 other-seeds"),
        slow("frameworks plain", "frameworks 2 lightning fsdp window=2"),
        slow("frameworks plain", "frameworks 2 fabric fsdp window=2"),
        slow("frameworks lightning", "frameworks 2 accelerate window=2"),
        ("frameworks plain", "frameworks 2 trainer window=2"),
        slow("train", "train 2 own-share"),
        slow("train noisy", "train noisy fused"),
        slow("train 2 stream", "train stream"),
        slow("sliced language", "sliced 2 language window=2"),
        slow("sliced", "sliced window=4 draws=5"),
        ("sliced own-loss", "sliced own-loss window=2"),
    ],
)
def test_the_same_training_is_equivalent(tmp_path, a, b):
    result = equivalent(tmp_path, a, b)
    assert outcome(result) == ("equivalent",), render(result)
    assert not result.warnings or "stream" in a, render(result)
    sharpness = result.about.sharpness
    assert (sharpness.comparator, sharpness.widened) == ("widened", True), render(result)
    assert sharpness.highest_score < 1
    assert 0 < sharpness.smallest_fault_at_worst < 1e-7
    assert all(sharpness.real_errors), render(result)


@pytest.mark.thorough(after=5)
@pytest.mark.parametrize(
    ("a", "b", "causes", "update", "text"),
    [
        ("train", "train 2 mean-of-means", "loss", 1, "B takes a mean of means"),
        slow("train window=3 mean-of-means", "train", "loss", 1, "A takes a mean of means"),
        slow("train bf16", "train bf16 window=3 mean-of-means", "loss", 1, "mean of means"),
        (
            "train",
            "train 2 divided=2",
            "loss",
            1,
            "2 times smaller, as when the loss is divided once too often by the number of ranks",
        ),
        slow("train", "train window=3 divided=3", "loss", 1, "number of micro-batches"),
        ("train", "train 2 fsdp clip-each-shard", "clipping", 1, "its own shard"),
        slow("train", "train 2 clip=0.31", "clipping", 1, "to norm 0.31"),
        slow("train no-clip", "train 2 fsdp root-left-out no-clip", "gradient-sync", 1, "embedding.weight"),
        slow("train", "train 2 unwrapped", "gradient-sync", 1, "not averaged"),
        slow("train no-clip", "train 2 tensor-parallel tanh no-clip", "forward", 1, "other outputs"),
        slow("train", "train 2 flat detached", "gradient", 1, "block."),
        ("train", "train window=2 no-zero", "accumulation", 2, "left over"),
        ("train", "train 2 smoothing=0.001 only-at=5", "loss", 5, "outputs agree"),
        ("train", "train 2 zero decay=0.0", "optimizer", 1, "weight_decay"),
        slow("train", "train 2 shrinks", "optimizer", 2, "head.weight"),
        slow("train", "train 2 rate-by-ranks", "learning-rate", 1, "follows the number of ranks"),
        slow("train", "train 2 batch=24", "data-order", 1, "12 examples in A, and 24 in B"),
        ("train", "train 2 same-share", "data-order", 1, "takes the same ones"),
        slow("train masks", "train 2 masks same-share", "data-order", 1, "same examples"),
        slow("train examples=41", "train 2 examples=41 drop-last", "data-order", 1, "covers other examples"),
        ("train", "train 2 truncates", "data-content", 1, "another batch"),
        slow("train masks", "train 2 masks mask=0.9", "data-content", 1, "field words"),
        slow("train", "train 2 fsdp frozen", "trainable", 1, "embedding.weight"),
        ("train dropout=0.1", "train dropout=0.2 window=2", "dropout", 1, "0.2"),
        slow("train dropout=0.1", "train 2 dropout=0.2 compiled", "dropout", 1, "0.2"),
        slow("train", "train 2 epochs=1", "run-length", 5, "after 4 updates"),
        ("train", "train 2 tanh decay=0.1 rate-by-ranks clip=0.2", "forward clipping learning-rate optimizer", 1, ""),
        ("sliced batch-norm", "sliced 2 batch-norm", "forward", 1, "over 16 examples in A, and over 8 in B"),
        slow("sliced batch-norm", "sliced batch-norm momentum=0.2", "forward", 1, "running_"),
        slow("sliced contrastive", "sliced 2 contrastive", "loss", 1, "in-batch negatives"),
        slow("sliced contrastive window=2", "sliced contrastive", "loss", 1, "in-batch negatives"),
        slow("sliced language", "sliced 2 language smoothing=0.001", "loss", 1, "losses"),
        slow("sliced language", "sliced 2 language shift=2", "data-content", 1, "shifted by 2"),
        ("sliced steps=20", "sliced 2 scale=3.0 steps=20", "data-content", None, "another draw"),
    ],
)
def test_a_fault_is_named(tmp_path, a, b, causes, update, text):
    result = equivalent(tmp_path, a, b)
    assert result.verdict == "diverged", render(result)
    assert [finding.cause for finding in result.findings] == causes.split(), render(result)
    assert update in (None, result.findings[0].update), render(result)
    assert text in said(result)


@pytest.mark.parametrize(
    ("a", "b", "options", "reason"),
    [
        ("train noisy", "train 2 noisy", {}, "draws random numbers"),
        ("train", "train noisy", {}, "draws random numbers"),
        ("sliced own-loss", "sliced 2 own-loss", {}, "labels reach neither"),
        ("train 2 stream", "train stream tanh", {}, "larger batches first"),
        ("train", "train 2", {"replay_size": 1e-5}, "raise --replay-size"),
    ],
)
def test_what_cannot_be_paired_is_inconclusive(tmp_path, a, b, options, reason):
    result = equivalent(tmp_path, a, b, **options)
    assert result.verdict == "inconclusive", render(result)
    assert reason in result.reason


@pytest.fixture
def deepspeed(monkeypatch):
    packages = build_environment(["deepspeed==0.20.3"], sys.executable).folder
    monkeypatch.setenv("PYTHONPATH", str(packages))
    monkeypatch.setenv("PATH", str(packages / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.mark.network
@pytest.mark.slow
def test_zero_3_compares_bit_for_bit(deepspeed):
    sound, other = (on_ranks(2, "layouts/frameworks.py", "deepspeed", "stage=3", word) for word in ("", "divided=2"))
    result = parity.diff(sound, sound)
    assert (result.verdict, result.warnings) == ("identical", []), render(result)
    assert parity.diff(sound, other, reruns=False).verdict == "diverged"


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("stage=0", "EQUIVALENT"),
        ("stage=1 window=2 seed=1", "EQUIVALENT"),
        ("stage=2 bf16", "EQUIVALENT"),
        ("stage=2 window=2 divided=2 decay=0.1", "DIVERGED in 2 ways: loss, optimizer"),
        # Its wrapper for master weights makes a step of nothing first, which Adam's correction counts.
        ("stage=0 bf16", "DIVERGED at update 1 of 8: optimizer"),
        ("stage=3 bf16 seed=1 window=2", "EQUIVALENT"),
        ("stage=3 divided=2", "DIVERGED at update 1 of 8: loss"),
    ],
)
@pytest.mark.sampled
def test_deepspeed(deepspeed, words, expected):
    theirs = on_ranks(2, "layouts/frameworks.py", "deepspeed", *words.split())
    result = parity.diff(command("layouts/frameworks.py", "plain"), theirs, equivalent=True)
    assert expected.replace(" B ", f" {result.labels[1]} ") in said(result)
    assert not result.warnings


@pytest.mark.thorough
def test_the_command_line_and_its_reports():
    example = ROOT / "examples/scaled.py"
    sides = f"python {example}", on_ranks(2, example, "--fsdp")
    found = cli("diff", "--equivalent", *sides, "--json", "--junit", "junit.xml", expect=1).json
    assert [(each["cause"], each["values"][0]) for each in found["findings"]] == [
        ("loss", ["counts", "238", "140 + 98"])
    ]
    assert [update for update, score in found["scores_by_update"] if score > found["score_limit"]] == [1]
    assert (found["comparator"], found["widened"]) == ("widened", True)
    assert [name for name, _ in found["scores_by_layer"]] == ["0", "1", "4"]
    page = Path(found["report"]).read_text()
    assert (page.count('class="gauge"'), page.count('class="limit"')) == (3, 1)
    assert "mean of means" in Path("junit.xml").read_text()
    assert not list(Path(found["out"]).glob("tape*"))


def test_a_plain_comparison_suggests_it(traces):
    result = suggest(compare(traces("layouts/train.py"), traces("layouts/train.py", "fsdp", "evaluates", "", ranks=2)))
    assert [note for note in result.notes if "--equivalent" in note]


def test_the_same_bits_in_float64_are_not_called_identical(tmp_path):
    result = equivalent(tmp_path, "train dropout=0.1", "train dropout=0.1 other-seeds")
    assert (outcome(result), result.about.sharpness.highest_score) == (("equivalent",), 0)


def test_an_uneven_last_batch_takes_a_tape_of_weights(tmp_path):
    result = equivalent(tmp_path, "train examples=41", "train 2 examples=41")
    assert (outcome(result), result.about.sharpness.comparator) == (("equivalent",), "noise-floor"), render(result)
    assert "each epoch's last update" in said(result)


def test_the_tape_keeps_to_its_size(tmp_path):
    result = equivalent(tmp_path, "train 2 fsdp epochs=20", "train epochs=20", replay_size=5e-4, keep_tape=True)
    assert result.verdict == "equivalent", render(result)
    assert "--replay-size" in result.coverage.not_covered[0]
    assert sum(path.stat().st_size for path in tmp_path.glob("tape-a/*") if path.is_file()) <= 5e5


@pytest.mark.parametrize("layout", ["fsdp evaluates unshards", "flat", "flat orig", "tensor-parallel no-clip", "zero"])
def test_sharded_runs_compare_bit_for_bit(traces, layout):
    sound, again, other = (traces("layouts/train.py", *layout.split(), word, ranks=2) for word in ("", "again", "tanh"))
    result = compare(sound, again)
    assert (result.verdict, result.warnings) == ("identical", []), render(result)
    assert outcome(compare(sound, other)) == ("diverged", "forward", 1)


def test_sharded_runs_are_replayed(tmp_path):
    a, b = (side(f"train fsdp dropout=0.1 {words}")[0] for words in ("", "other-seeds decay=0.1 tanh"))
    result = forked.diff(a, b, tmp_path, Rules(replay=ReplayOptions(True)), 2)
    assert [finding.cause for finding in result.findings] == ["forward", "optimizer"], render(result)


def test_shards_show_what_ranks_do_apart(traces):
    sound, whole, partly = (
        traces("layouts/train.py", "no-clip", *words.split(), ranks=2) for words in ("fsdp", "", "fsdp root-left-out")
    )
    assert outcome(compare(whole, sound)) == ("diverged", "topology", 1)
    assert [warning.cause for warning in compare(partly, partly).warnings] == ["ranks-drift"] * 2


@pytest.mark.parametrize(
    ("words", "changes", "expected"),
    [
        ("language", "draws=3", ("identical",)),
        ("", "draws=3", ("identical",)),
        ("language", "draws=3 smoothing=0.01", ("diverged", "forward", 1)),
        ("language", "draws=3 shift=0", ("diverged", "data-content", 1)),
        ("own-loss", "draws=3", ("inconclusive",)),
    ],
)
def test_replay_swaps_batches_that_come_from_no_loader(tmp_path, words, changes, expected):
    a, b = side(f"sliced {words}")[0], side(f"sliced {words} {changes}")[0]
    result = forked.diff(a, b, tmp_path, Rules(replay=ReplayOptions(True)))
    assert outcome(result) == expected, render(result)


@pytest.mark.parametrize(
    ("faulty", "brief"), [("....", False), (".x..", True), ("x.xxx", True), ("..xx", True), (".xxx.", False)]
)
def test_a_brief_gap_wants_more_runs(faulty, brief):
    scores = (Scores({0: Score(100.0 * (mark == "x"), 0.0, 1.0, (1.0, 1.0))}) for mark in faulty)
    updates = {
        number: ScoredUpdate((Observed(), Observed()), {"applied": each}) for number, each in enumerate(scores, 1)
    }
    assert NoiseFloor(updates).begins_briefly(list(updates)) == brief
