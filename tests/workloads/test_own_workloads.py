"""A user's workload file, wherever a built-in one's name goes."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import FIXTURES, ROOT, SCRIPTS, cli, recipe_options, slow
from safetensors.torch import load_file
from test_backends import train_all
from test_resume import BACKENDS, train

import parity
from parity.commands.common import parse_target
from parity.commands.run import RunOptions
from parity.commands.upgrade import UpgradeOptions, _regroup
from parity.errors import UsageError
from parity.training.plan import SavingOptions
from parity.training.planning import make_plan
from parity.workloads.options import instantiate, make_recipe, parse_with_workload
from parity.workloads.registry import is_reference
from parity.workloads.run_contract import load_examples

EXAMPLE, TOWERS = str(ROOT / "examples/workload.py"), str(SCRIPTS / "workloads/towers.py")


def edited(*changes):
    source = Path(EXAMPLE).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    return "mine.py"


def line_of(text):
    return next(number for number, line in enumerate(Path("mine.py").read_text().splitlines(), 1) if text in line)


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(
    ("workload", "options"),
    [
        (EXAMPLE, {"devices": 2, "epochs": 2, "precision": "bf16", "accumulate": 3, "num_workers": 1}),
        slow(TOWERS, {"devices": 1, "distance": "cosine"}),
        (TOWERS, {"devices": 3, "clip": 0.5, "sizes": (5, 2)}),
    ],
    ids=lambda value: Path(value).stem if isinstance(value, str) else str(value),
)
def test_all_three_loops_agree(tmp_path, workload, options):
    result = train_all(tmp_path, workload, preset=None, threads=1, **options)
    assert (result.metrics["a"]["examples"], result.warnings) == (150 if workload == EXAMPLE else 13, [])


@pytest.mark.parametrize(
    ("workload", "updates"), [(EXAMPLE, (30, 44)), slow(TOWERS, (4, 6))], ids=["example", "towers"]
)
def test_one_backend_resumes_the_other_exactly(tmp_path, workload, updates):
    options = recipe_options(devices=2, threads=1, epochs=2)
    plan = make_plan(workload, options, SavingOptions(save_steps=2, max_checkpoints=99))
    expected = [train(package, plan, tmp_path / package) for package in BACKENDS]
    assert expected[0] == expected[1]
    for writer, reader, update in zip(BACKENDS, reversed(BACKENDS), updates, strict=True):
        checkpoint = tmp_path / writer / f"checkpoints/step-{update:08d}"
        assert any(name.startswith("1.") for name in load_file(checkpoint / "buffers.safetensors"))
        resumed = make_plan(workload, recipe_options(), SavingOptions(resume=checkpoint))
        assert train(reader, resumed, tmp_path / f"resumed-{reader}") == expected[0]


@pytest.mark.slow
def test_a_resume_holds_the_file_to_its_checkpoint(tmp_path):
    plan = make_plan(edited(), recipe_options(max_steps=2, threads=1, width=4))
    train("accelerate_impl", plan, tmp_path / "out")

    def resume(*changes, **options):
        return make_plan(edited(*changes), recipe_options(**options), SavingOptions(resume=tmp_path / "out"))

    assert "file has changed" in resume("Noisy stripes", "Stripes").notices[0]
    for changes, options, message in [
        ((), {"width": 8}, "--width was 4 and is now 8"),
        (("Stripes(700", "Stripes(701"), {}, "does not give the examples"),
        (("bias=False", "bias=True"), {}, "it lacks 0.bias"),
    ]:
        with pytest.raises(UsageError, match=message):
            resume(*changes, **options)


def test_an_example_draws_by_epoch_and_index_alone():
    examples, _ = load_examples(instantiate(EXAMPLE, make_recipe(EXAMPLE, recipe_options(), "cpu")))
    state = torch.get_rng_state()
    alone, together = examples[5].example[0], examples.__getitems__([9, 5])[1].example[0]
    examples.epoch = 1
    assert (alone.equal(together), alone.equal(examples[5].example[0])) == (True, False)
    assert state.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("old", "new", "at", "message"),
    [
        ("SIZE, ANGLES = 16, 4", "SIZE, ANGLES = 16 4", "16 4", "SyntaxError"),
        ("import parity", "import parity, nowhere", "nowhere", "No module named 'nowhere'"),
        ("SIZE, ANGLES = 16, 4", "raise SystemExit(2)", "SystemExit", "it exits"),
        ("def scores", "def score", "class Angles", "must define scores"),
        ("@dataclass", "", "class Angles", "needs @dataclass"),
        ("noise: float = 1.5", "seed: int = 1", "seed: int", "the name seed is Parity's own"),
        ("width: int = 8", "width: int", "width: int", "needs a default"),
        ('"epochs": 3', '"epoch": 3', "presets =", "quick sets epoch, and can set only"),
        ('"epochs": 3', '"epochs": "3"', "presets =", "quick sets epochs to '3'"),
        ('"epochs": 3', '"epochs": 0', "presets =", "--epochs must be from 1"),
        ("self.images[index]", "self.image[index]", "self.image[", "AttributeError"),
        ("torch.rand(())", "random.SystemRandom().random()", "def examples", "differ when they are read again"),
        ("*block(1)", "*block(3)", "cross_entropy(model", "RuntimeError: .*channels"),
        ("model(images), labels)", "model(images), labels, reduction='none')", "def loss", r"scalar .* shape \(16,\)"),
        (', reduction="none"', "", "def scores", "loss must have a row for each of the batch's 16 examples"),
        ('"accuracy":', '"examples":', "class Angles", "a metric cannot be called 'examples'"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(old, new, at, message):
    file = edited("import torch\n", "import random, torch\n", old, new)
    with pytest.raises(UsageError, match=rf"^mine.py, line {line_of(at)}\b.*{message}"):
        make_plan(file, recipe_options())


def test_a_training_script_is_not_run_by_mistake():
    Path("train.py").write_text("class Net: pass\nopen('model.pt', 'w')\n")
    for verb in ("run", "bench"):
        assert "as in 'python train.py'" in cli(verb, "train.py", expect=2).stderr
    assert not Path("model.pt").exists()
    assert not is_reference("CONFIG=train.py")


def test_state_that_no_checkpoint_holds_is_told():
    file = edited("        return cross_entropy(model", "        self.calls = 1\n        return cross_entropy(model")
    assert "do not hold calls" in make_plan(file, recipe_options()).notices[0]


def test_no_option_is_ignored():
    with pytest.raises(UsageError, match="--fused has no effect"):
        make_plan(TOWERS, recipe_options(fused=True, learning_rate=0.1))
    with pytest.raises(UsageError, match="the name out is Parity's own"):
        parse_with_workload(RunOptions, [edited("noise: float = 1.5", "out: str = ''")], "run")


def test_each_way_to_name_one(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("team/tasks").mkdir(parents=True)
    shutil.copy(EXAMPLE, "team/tasks/angles.py")
    Path("two of them.py").write_text(Path(EXAMPLE).read_text() + "\nclass A(Angles): pass\nclass B(Angles): pass\n")
    for name, expected in {"team.tasks.angles:Angles": "Angles", "two of them.py:B": "B", "mrpc": "mrpc"}.items():
        args = parse_with_workload(RunOptions, ["--out", "kgt5", "--json", name], "run")
        assert make_recipe(args.workload, args.recipe, "cpu").workload == expected
    for name, message in {
        "two of them.py": "several workloads",
        "team.tasks.angles:Stripes": "no subclass of parity.Workload called Stripes",
        "absent.py": "no workload file absent.py",
        "mrcp": "no workload 'mrcp'",
    }.items():
        with pytest.raises(UsageError, match=message):
            parse_with_workload(RunOptions, [name, "--width", "2"], "run")


def test_own_options_reach_each_command():
    words = ["--old", "six==1.16.0", TOWERS, "--sizes", "4", "2", "--no-mask", "--devices=2"]
    _, target = parse_target(UpgradeOptions, _regroup(words), "upgrade")
    assert target.recipe.own == {"sizes": (4, 2), "mask": False}
    assert parse_with_workload(RunOptions, [TOWERS, *target.recipe.words()], "run").recipe == target.recipe
    assert parse_with_workload(RunOptions, ["--model_size", "base", "kgt5"], "run").recipe.own == {"model_size": "base"}
    assert make_recipe(EXAMPLE, recipe_options(preset="long", width=8), "cpu").own == {"width": 8, "noise": 1.5}
    assert "Channels in each convolution" in cli("run", EXAMPLE, "--help").stdout


@pytest.mark.slow
def test_a_baseline_of_one():
    shutil.copy(TOWERS, "towers.py")
    assert cli("check", "towers.py", "--baseline", "base.jsonl", "--update", "--json").json["workload"] == "Towers"
    result = parity.check("towers.py --distance cosine", "base.jsonl")
    assert (result.verdict, result.findings[0].update) == ("diverged", 1)


def test_a_checkpoint_of_format_2_still_resumes(tmp_path):
    plan = make_plan(
        str(FIXTURES / "checkpoint-2/workload.py"), recipe_options(), SavingOptions(resume=FIXTURES / "checkpoint-2")
    )
    _, updates, metrics, _ = train("lightning_impl", plan, tmp_path)
    assert (updates, metrics["seen"]) == (4, 16)
