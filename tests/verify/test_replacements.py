"""What a tape replaces hides no fault, and checking that raises no false alarm."""

import forked
import pytest
from conftest import outcome, script, slow

from parity.report.terminal import render
from parity.trace.reader import Trace
from parity.verify.rules import ReplayOptions, Rules

REPLAY, EQUIVALENT = {"replay": True}, {"equivalent": True}
STATISTICS = "small differences in the random augmentation"


def diff(folder, a, b, ranks=None, **options):
    a, b = (script("augmenting.py", *words.split()) for words in (a, b))
    return forked.diff(a, b, folder, Rules(replay=ReplayOptions(**options)), ranks)


def not_covered(result):
    return "; ".join(result.coverage.not_covered)


SOUND = [
    # The first script's words, the second's if they are others, and whether the same seeds give the same batches.
    ("own-torch own-numpy own-python module-generator", None, True),
    ("mlm", "mlm/2", False),
    ("sliced loop-jitter loop-label-noise", None, None),
    slow("jitter", None, True),
    slow("jitter", "jitter/2", False),
    slow("loud", "loud/2", False),
    slow("numpy", "numpy/2", False),
    slow("flip", "flip/2", False),
    slow("rare", "rare/2", None),
    slow("crop", "crop/2", False),
    slow("cutout", "cutout/2", False),
    slow("heavy-tails", "heavy-tails/2", False),
    slow("loud flip", "loud flip reversed", False),
    slow("own-torch", "own-torch/2", False),
    slow("own-numpy", "own-numpy/2", False),
    slow("own-python", "own-python/2", False),
    slow("fresh-generator", None, False),
    slow("crop flip workers=2", "crop flip", True),
    slow("numpy workers=1", "numpy/2 workers=2", False),
    slow("only-in-workers workers=1", None, False),
    slow("mixup", None, True),
    slow("mixup", "mixup/2", False),
    slow("rare-batch", "rare-batch/2", None),
    slow("mlm workers=1", None, True),
    slow("word-dropout", "word-dropout/2", False),
    slow("spans", "spans/2", False),
    slow("negatives", "negatives/2", False),
    slow("label-noise", "label-noise/2", False),
    slow("any-index", None, True),
    slow("weighted jitter", None, True),
    slow("stream jitter", None, None),
    slow("loop-mixup", None, None),
    slow("loop-mlm", None, None),
    slow("sliced loop-mixup", "sliced loop-mixup/2", None),
    slow("sliced loop-mlm", "sliced loop-mlm/2", None),
    slow("sliced with-replacement loop-jitter", None, None),
    slow("sliced loop-label-noise epochs=1", None, None),
    slow("sliced sampled-labels epochs=1", None, None),
]


@pytest.mark.parametrize("mode", [REPLAY, slow(EQUIVALENT)], ids=["replay", "equivalent"])
@pytest.mark.parametrize(("a", "b", "proven"), SOUND)
def test_sound_pairs_raise_no_alarm(tmp_path, a, b, proven, mode):
    result = diff(tmp_path, a, f"{b or a} seed=1 {'window=2' * (mode is EQUIVALENT)}", **mode)
    assert result.passed, render(result)
    assert proven in (None, STATISTICS not in not_covered(result)), render(result)


def allow(*causes):
    return {"allow": causes}


# Each line of the table in docs/replay.md: the fault is in the very thing that is replaced, switched off or left out.
FOUND = [
    ("", "other-start", None, REPLAY, "initial-weights", "another draw"),
    ("", "apart", (None, 2), EQUIVALENT, "gradient-sync", "start from other values"),
    slow("sliced", "sliced apart", 2, REPLAY, "gradient-sync", "start from other values"),
    slow("sliced", "sliced apart", 2, allow("initial-weights", "rng"), "gradient-sync", "broadcast"),
    slow("", "unshuffled", None, REPLAY, "data-order", "does not shuffle"),
    slow("sliced ddp", "sliced ddp same-share", 2, REPLAY, "data-order", "every rank the same examples"),
    slow("", "off-by-one", None, REPLAY, "data-content", "From the same examples"),
    slow("", "off-by-one seed=1", None, REPLAY | {"replay_updates": 3}, "data-content", "From the same examples"),
    ("jitter", "jitter off-by-one", None, EQUIVALENT, "data-content", "From the same examples"),
    ("loud", "loud/2 off-by-one seed=1", None, REPLAY, "data-content", "from those"),
    slow("jitter", "jitter one-wrong seed=1", None, REPLAY, "data-content", "from those"),
    slow("jitter", "jitter amount=0.002 workers=1", None, REPLAY, "data-content", "apart"),
    slow("mlm", "mlm/2 share=0.25 window=2", None, EQUIVALENT, "data-content", "field 0"),
    slow("jitter", "", None, REPLAY, "data-content", "the same each time"),
    slow("", "only-in-workers workers=1", None, REPLAY, "data-content", "the same each time"),
    slow("stream jitter", "stream jitter wrong-labels seed=1", None, REPLAY, "data-content", "same inputs"),
    slow("stream jitter", "stream jitter shifted seed=1", None, REPLAY, "data-content", "rows of mean"),
    ("sliced", "sliced wrong-labels", None, EQUIVALENT, "data-content", "same inputs"),
    slow("sliced", "sliced wrong-labels seed=1", None, allow("data-order"), "data-content", "same inputs"),
    slow("sliced wrong-labels", "sliced seed=1", None, REPLAY, "data-content", "same inputs"),
    slow("sliced epochs=1", "sliced wrong-labels seed=1 epochs=1", None, REPLAY, "data-content", "same inputs"),
    slow("sliced loop-jitter", "sliced loop-jitter off-by-one seed=1", None, REPLAY, "data-content", "same inputs"),
    slow("dropout=0.1", "dropout=0.1 reseeds", None, REPLAY, "rng", "used before"),
    slow("dropout=0.1", "dropout=0.2", None, EQUIVALENT, "dropout", "0.2"),
    slow("", "scaled-outputs", None, REPLAY, "forward", "outputs differ"),
    slow("", "clips", None, REPLAY, "clipping", ""),
    slow("", "rate=0.2 decay=0.1", None, allow("learning-rate"), "optimizer", "weight_decay"),
    slow("", "shrinks", None, REPLAY, "optimizer", ""),
    slow("level=0.1 saved-level", "level=0.2 saved-level", None, REPLAY, "forward", "level"),
    slow("level=0.1", "level=0.2 seed=1", None, REPLAY, "forward", "the values of level now differ"),
    ("average", "average pace=0.11 seed=1", None, REPLAY | {"replay_updates": 3}, "weight-average", "a copy of"),
    slow("target-network", "target-network pace=0.2 rate=0.2", None, allow("learning-rate"), "weight-average", ""),
    slow("average", "average window=2 each-pass", None, EQUIVALENT, "weight-average", "a copy of"),
    ("saves", "saves prune rate=0.2", None, allow("learning-rate"), "saved-weights", "last.weight"),
    slow("saves", "saves prune decay=0.1", None, allow("optimizer"), "saved-weights", "last.weight"),
    slow("saves", "saves prune scaled-outputs", None, allow("forward"), "saved-weights", "last.weight"),
    slow("", "prune rate=0.2", None, allow("learning-rate"), "optimizer", "By the exit"),
    slow("saves", "saves prune", None, EQUIVALENT, "saved-weights", "last.weight"),
]


@pytest.mark.parametrize(("a", "b", "ranks", "options", "cause", "text"), FOUND)
def test_a_fault_in_what_is_replaced_is_found(tmp_path, a, b, ranks, options, cause, text):
    result = diff(tmp_path, a, b, ranks, **options)
    assert outcome(result)[:2] == ("diverged", cause), render(result)
    assert text in " ".join(render(result).split())


@pytest.mark.parametrize(
    ("a", "b", "ranks", "options", "text"),
    [
        slow("flip", "flip chance=0.45", None, REPLAY, STATISTICS),
        slow("sliced", "sliced shifted=0.01 seed=1", None, REPLAY, "how the models' inputs are drawn"),
        slow("stream jitter", "stream jitter shifted=0.01", None, REPLAY, "which examples the streams hold"),
        slow("sliced dropout=0.1 own-streams", "sliced dropout=0.1", 2, REPLAY, "draw the same random numbers"),
        slow("dropout=0.1", "dropout=0.1 early-dropout", None, EQUIVALENT, "where dropout is applied"),
        slow("", "compiled", None, EQUIVALENT, "the compiling of score"),
        slow("level=0.1", "level=0.2 seed=1", None, EQUIVALENT, "level, a buffer that is not saved"),
        slow("average", "", None, REPLAY, "that only the first run keeps"),
        slow("saves", "saves prune", None, REPLAY | {"replay_updates": 3}, "everything after 3 updates"),
        slow("", "scaled-outputs", None, allow("forward"), "the backward pass"),
        ("saves average", "saves average pace=0.2", None, allow("weight-average", "rng"), "saved files"),
    ],
)
def test_what_cannot_be_checked_is_named(tmp_path, a, b, ranks, options, text):
    result = diff(tmp_path, a, b, ranks, **options)
    assert result.passed, render(result)
    assert text in not_covered(result)


@pytest.mark.parametrize(
    ("b", "options"),
    [
        ("rate=0.2 decay=0.1", allow("learning-rate", "optimizer")),
        slow("seed=1", REPLAY),
        slow("seed=1 window=2", EQUIVALENT),
    ],
)
def test_what_outlives_the_loop_agrees_where_it_should(tmp_path, b, options):
    words = "saves average level=0.1"
    result = diff(tmp_path, words, f"{words} {b}", **options)
    assert result.passed, render(result)
    assert "copies" not in not_covered(result)


@pytest.mark.parametrize(
    ("size", "ranks", "fits"), [(2_000, None, False), (150_000, None, True), slow(20_000, 2, False), slow(4e5, 2, True)]
)
def test_an_allowance_keeps_the_tape_to_its_size(tmp_path, size, ranks, fits):
    options = allow("learning-rate") | {"replay_size": size / 1e9, "keep_tape": True}
    result = diff(tmp_path, "sliced epochs=9", "sliced epochs=9 rate=0.2", ranks, **options)
    assert result.verdict == ("identical" if fits else "inconclusive"), render(result)
    assert "--replay-size" in (not_covered(result) if fits else result.reason)
    assert sum(path.stat().st_size for path in (tmp_path / "tape-a").rglob("*") if path.is_file()) <= size


def test_asking_a_loader_leaves_its_generators_as_they_were(tmp_path, traces):
    words = "own-torch own-numpy own-python module-generator numpy flip"
    diff(tmp_path, words, words, **REPLAY)
    taped, plain = Trace.open(tmp_path / "a/trace"), traces("augmenting.py", *words.split())
    assert list(taped.ranks[0])[-1].weights.digest == list(plain.ranks[0])[-1].weights.digest
