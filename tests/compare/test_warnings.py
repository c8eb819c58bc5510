"""What one run shows by itself."""

import re
from pathlib import Path

import forked
import pytest
from conftest import cli, outcome, script, slow

from parity.compare.health import inspect
from parity.report.conclusion import warning
from parity.verify.rules import ReplayOptions, Rules


def warnings(traces, words):
    ranks = 2 if words.startswith("2") else None
    return list(map(warning, inspect(traces("alone.py", *words.split(), ranks=ranks)).warnings))


@pytest.mark.parametrize(
    ("words", "cause", "said"),
    [
        ("2 accelerate own-sampler", "examples-never-seen", "38 of its 70 examples.*drop the DistributedSampler"),
        ("2 seed-by-rank", "examples-never-seen", "leaves out"),
        ("stream", "examples-repeat", r"alone.py:\d+ comes 2 times.*get_worker_info"),
        ("noisy own", "repeated-noise", "2 workers.*from dataset.own"),
        ("noisy one-seed", "repeated-noise", "torch's global stream"),
        ("2 noisy-ranks", "repeated-noise", r"On 2 ranks.*seed \+ rank"),
        slow("2 noisy-ranks worker", "repeated-noise", "On 2 ranks"),
        ("2 accelerate gather", "evaluation-repeats", "repeats 3 of its 21.*gather_for_metrics"),
        ("2 padded", "evaluation-repeats", "repeats 1 of its 21"),
        ("stays-in-train-mode", "evaluates-in-train-mode", "6 evaluated batches.*statistics learn"),
        ("stays-in-train-mode instance-norm dropout", "evaluates-in-train-mode", "dropout is on[.] call model.eval"),
        ("functional-dropout", "evaluates-in-train-mode", "though the model is in eval mode.*training=self.training"),
        ("attention-dropout", "evaluates-in-train-mode", "6 evaluated batches.*dropout_p"),
        ("compiled-keys", "weights-not-loaded", r"alone.py:\d+ matched 0 of.*stored names begin with '_orig_mod.'"),
        ("bare-keys", "weights-not-loaded", "4 parameters unloaded.*model's names begin with 'body.'"),
        ("whole-checkpoint", "weights-not-loaded", "matched 0 of its 2 keys"),
        ("bf16", "weights-never-change", "kept in bfloat16.*float32"),
    ],
)
def test_a_fault_is_told(traces, words, cause, said):
    found = warnings(traces, words)
    assert [each.cause for each in found] == [cause]
    assert re.search(said, f"{found[0].evidence} {found[0].fix}"), found[0]


@pytest.mark.parametrize(
    "words",
    [
        "2",
        "2 weighted",
        "2 accelerate gather_for_metrics",
        "2 noisy-ranks apart",
        "stream shares",
        "refreshes samples dropout",
        "stays-in-train-mode instance-norm",
        "samples-a-latent",
        "noisy",
        "noisy seeded-by-index",
        "new-head",
        "compiled-keys second-try",
        "compiled-keys spare",
        "cancelled-bias",
    ],
)
def test_a_sound_habit_gets_no_warning(traces, words):
    assert warnings(traces, words) == []


def test_replay_does_not_take_repeated_noise_for_luck(tmp_path):
    sides = script("alone.py", "noisy"), script("alone.py", "noisy", "own")
    assert outcome(forked.diff(*sides, tmp_path, Rules(replay=ReplayOptions(True)))) == ("diverged", "rng", 1)


def test_strict_and_the_report():
    words = ["--json", "--junit", "junit.xml", "--", "python", *script("alone.py", "compiled-keys")]
    page = Path(cli("record", "--strict", *words, expect=1).json["report"]).read_text()
    assert ("weights-not-loaded" in page, page.count("<svg")) == (True, 3)
    assert 'failures="1"' in Path("junit.xml").read_text()
