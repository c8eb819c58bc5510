"""Runs that do not repeat, in each verb.

`atomics` sums an embedding's gradient in a random order, on the emulated device. `jitter` moves last places in a
backward of the script's own, anywhere. The CPU stands in where the device adds nothing, since it is faster.
"""

import random
import re
from dataclasses import dataclass
from pathlib import Path

import forked
import pytest
from conftest import ON_A_GPU, SCRIPTS, cli, command, emulated_only, git, outcome, script, slow

from parity.launch.sides import Side
from parity.verify.bisection import Search
from parity.verify.rules import ReplayOptions, Rules, StartOptions

NOISY = "host jitter"
NOISE = ("inconclusive", "nondeterminism", 1)


def train(words):
    return script("device/train.py", *(word for word in words.split() if not (ON_A_GPU and word == "host")))


def diff(a, b, resumed=False, behind=False, **replay):
    rules = Rules(replay=ReplayOptions(**replay))
    return forked.diff(train(a), train(b), Path("out").absolute(), rules, resumed=resumed, behind=behind)


@pytest.mark.parametrize(
    ("words", "operator", "source"),
    [
        pytest.param("atomics epochs=1 steps=2", "EmbeddingBackward", "self.table(tokens)", marks=emulated_only),
        slow("jitter", "JitterBackward", "values.clone()"),
    ],
)
def test_within_the_noise_the_operator_is_named_and_the_runs_are_equivalent(words, operator, source):
    result = diff(words, words, behind=True)
    assert (outcome(result), result.behind.verdict) == (NOISE, "equivalent")
    assert operator in result.findings[0].evidence
    assert source in result.findings[0].lines[0].source
    assert ("--deterministic" in result.findings[0].fix) == ("atomics" in words)


@pytest.mark.parametrize(
    ("both", "fault", "expected"),
    [
        slow("", "decay=0.02", ("optimizer", 1)),
        ("bf16", "epochs=3", ("run-length", 9)),
        slow("", "smoothing=0.02 from=6", ("loss", 6)),
        slow("", "gelu=tanh", ("forward", 1)),
        slow("bf16", "decay=0.02", ("optimizer", 1)),
        slow("relu epochs=60 lr=0.3", "epochs=61", ("run-length", 241)),
    ],
)
def test_a_fault_well_over_the_noise_is_diverged(both, fault, expected):
    result = diff(f"{NOISY} {both}", f"{NOISY} {both} {fault}")
    assert outcome(result) == ("diverged", *expected)
    assert re.search("does not repeat itself from update 1|repeats itself up to there", result.findings[0].evidence)


def test_other_clipping_is_named_through_the_noise():
    assert outcome(diff(NOISY, f"{NOISY} clip")) == ("diverged", "clipping", 1)


@pytest.mark.slow
def test_it_is_the_noisy_side_whose_noise_is_measured_most():
    assert diff(NOISY, "host decay=0.02").verdict == "diverged"
    assert [len(list(Path("out").glob(f"{side}-noise-*"))) for side in "ab"] == [5, 1]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("host", "host jitter size=3000"),
        slow("host jitter size=3000", "host"),
        slow(*["host jitter bf16 evaluate"] * 2),
        slow(*["host jitter relu epochs=60 lr=0.3 evaluate"] * 2),
    ],
)
def test_noise_that_is_large_or_grows_is_no_fault(a, b):
    assert outcome(diff(a, b)) == NOISE


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (NOISY, f"{NOISY} seed=1", NOISE),
        slow(NOISY, f"{NOISY} seed=1 lr=0.02", ("diverged", "learning-rate", 1)),
        slow(NOISY, "host", NOISE),
        slow(NOISY, f"{NOISY} smoothing=0.02 from=3", ("diverged", "loss", 3)),
    ],
)
def test_replay(a, b, expected):
    result = diff(a, b, replay=True)
    assert (outcome(result), len(result.findings)) == (expected, 1)
    assert expected != NOISE or "JitterBackward" in result.findings[0].evidence


@pytest.mark.parametrize(
    ("b", "equivalent", "expected"),
    [
        slow("", False, ("inconclusive", "nondeterminism", 5)),
        slow("smoothing=0.02 from=7", False, ("diverged", "loss", 7)),
        slow("forget", False, ("diverged", "optimizer-state", 5)),
        slow("window=2", True, ("equivalent",)),
        slow("window=2 forget", True, ("diverged", "optimizer-state", 5)),
    ],
)
def test_resuming(tmp_path, b, equivalent, expected):
    file = tmp_path / "half.pt"
    assert outcome(diff(f"{NOISY} save={file}", f"{NOISY} resume={file} {b}", True, equivalent=equivalent)) == expected


@pytest.mark.slow
def test_a_resume_is_given_the_checkpoint_of_the_taped_run_and_the_users_stays():
    sides = (command("device/train.py", NOISY, word) for word in ("save=half.pt", "resume=half.pt window=2"))
    result = cli("diff", "--json", "--resumed", "--equivalent", "--out", "out", *sides).json
    assert (result["verdict"], "checkpoint of a rerun" in " ".join(result["notes"])) == ("equivalent", True)
    assert list(Path().rglob("half.pt")) == [Path("half.pt")]


@emulated_only
@pytest.mark.parametrize(("b", "verdict"), [slow("", "inconclusive"), slow("scaled", "diverged")])
def test_a_script_that_only_predicts(tmp_path, b, verdict):
    rules = Rules(starts=StartOptions(inference=True))
    result = forked.diff(
        script("device/predict.py", "atomics"), script("device/predict.py", "atomics", b), tmp_path, rules
    )
    assert result.verdict == verdict
    assert b or "`index_add`" in result.findings[0].evidence


@dataclass
class History:
    """Each point is a number, and has the script's arguments."""

    arguments: list[str]
    package = None

    def name(self, point):
        return point

    title = name

    def sides(self, point, runner, stack):
        return {"command": Side(point, train(self.arguments[int(point)]), None)}


def bisect(out, arguments, **replay):
    out.mkdir()
    result = Search(forked.Runner(out, Rules(replay=ReplayOptions(**replay))), History(arguments)).run(
        list(map(str, range(len(arguments))))
    )
    found = [each.about.bisection for each in (result, result.behind) if each]
    return result.verdict, {(each.first_bad, each.range) for each in found if each.first_bad}


def test_bisection_blames_the_fault_and_not_the_commit_that_brings_noise(tmp_path):
    history = ["host", "host", NOISY, NOISY, f"{NOISY} decay=0.02"]
    assert bisect(tmp_path / "out", history) == ("diverged", {("4", None)})


@pytest.mark.slow
@pytest.mark.parametrize(("noisy", "replay"), [pytest.param("atomics", False, marks=emulated_only), (NOISY, True)])
def test_bisection_on_the_device_and_by_replay(tmp_path, noisy, replay):
    history = [noisy, noisy, f"{noisy} decay=0.02"]
    assert bisect(tmp_path / "out", history, replay=replay) == ("diverged", {("2", None)})


FAULTS = ("decay=0.02", "smoothing=0.02", "smoothing=0.05 from=6", "lr=0.011", "clip")


@pytest.mark.slow
@pytest.mark.parametrize("trial", range(20))
@pytest.mark.parametrize("faulty", [True, False])
def test_bisections_of_a_noisy_history(tmp_path, faulty, trial):
    """Every other trial has kinks, across which noise may push a value."""
    common, guilty = f"{NOISY} seed={trial} {'relu' * (trial % 2)}", random.Random(trial).randint(1, 7)
    history = [f"{common} {FAULTS[trial % len(FAULTS)] * (faulty and point >= guilty)}" for point in range(8)]
    expected = ("diverged", {(str(guilty), None)}) if faulty else ("inconclusive", set())
    assert bisect(tmp_path / "out", history) == expected


@pytest.mark.slow
def test_bisecting_commits_from_the_command_line():
    git("init")
    Path("accelerator.py").write_text("import contextlib\nDEVICE, measured = 'cpu', contextlib.nullcontext\n")
    source, commits = (SCRIPTS / "device/train.py").read_text(), []
    for number in range(5):
        Path("train.py").write_text(
            f"# {number}\n" + source.replace('"decay", 0.01', f'"decay", {0.01 * (1 + (number > 2))}')
        )
        git("add", "*.py")
        git("commit", "--message", str(number))
        commits.append(git("rev-parse", "HEAD"))
    words = ["--json", "--good", commits[0], "--bad", "HEAD", "--", "python", "train.py", "jitter"]
    assert cli("bisect", *words, expect=1).json["first_bad"] == commits[3]


def check(*words, name="train.py", flags=(), expect=0):
    run = command(f"device/{name}", *words).split()
    return cli("check", "--json", "--baseline", "base.jsonl", *flags, "--", *run, expect=expect).json


@pytest.mark.slow
def test_a_baseline_allows_for_noise_and_says_so():
    notes = " ".join(check(NOISY, "evaluate", flags=["--update"])["notes"])
    assert "does not repeat itself" in notes and "JitterBackward" in notes
    assert check(NOISY, "evaluate")["verdict"] == "close"
    finding = check(NOISY, "evaluate smoothing=0.001 from=7", expect=1)["findings"][0]
    assert (finding["cause"], finding["update"]) == ("loss", 7)


@pytest.mark.slow
@emulated_only
def test_a_baseline_of_noisy_predictions():
    assert "index_add" in " ".join(check("atomics", name="predict.py", flags=["--update", "--inference"])["notes"])
    assert check("atomics", name="predict.py")["verdict"] == "close"
    assert check("atomics scaled", name="predict.py", expect=1)["verdict"] == "diverged"


@pytest.mark.slow
def test_an_unseeded_run_is_not_stored():
    run = command("images_torch.py", "unseeded").split()
    result = cli("check", "--json", "--update", "--baseline", "base.jsonl", "--", *run, expect=3).json
    assert (result["findings"][0]["cause"], Path("base.jsonl").exists()) == ("nondeterminism", False)
