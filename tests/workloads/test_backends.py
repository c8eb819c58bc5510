"""Lightning, Accelerate and the bare loop compute the same bits."""

import csv
import json

import forked
import pytest
import transformers
from conftest import compare, outcome, recipe_options, slow

from parity.report.terminal import render
from parity.training.plan import SavingOptions
from parity.training.planning import make_plan

PACKAGES = ("lightning_impl", "accelerate_impl", "parity.bare_ddp")
EVERYTHING = {"accumulate": 4, "clip": 0.5, "precision": "bf16", "num_workers": 2}


def train_all(tmp_path, workload, packages=PACKAGES, saving=None, **options):
    """Train on each backend, and require that they are identical. Returns the last comparison."""
    plan = make_plan(workload, recipe_options(**{"preset": "offline", **options}), saving)
    first, *others = (
        forked.record(
            forked.backend(name, plan, tmp_path / name / "out", export=True), tmp_path / name, plan.recipe.ranks
        )
        for name in packages
    )
    for other in others:
        result = compare(first, other)
        assert outcome(result) == ("identical",), render(result)
        assert result.metrics["a"] == result.metrics["b"]
        assert result.ranks == plan.recipe.ranks
    return result


@pytest.mark.thorough(after=2)
@pytest.mark.parametrize("devices", [slow(1), 2, slow(3), slow(4)])
@pytest.mark.parametrize(
    ("workload", "metric", "learned"), [("mrpc", "f1", 0.9), ("polarity", "accuracy", 0.9), ("kgt5", "hits@1", 0.15)]
)
def test_identical_on_any_number_of_ranks(tmp_path, workload, metric, learned, devices):
    result = train_all(tmp_path, workload, devices=devices)
    assert result.updates == 2 * -(-403 // (8 * devices))
    assert result.metrics["a"]["examples"] == 61
    assert result.metrics["a"][metric] > learned


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(
    ("workload", "devices", "options"),
    [
        *(slow("mrpc", 2, {name: value}) for name, value in EVERYTHING.items()),
        ("mrpc", 2, EVERYTHING),
        *(slow("mrpc", devices, EVERYTHING) for devices in (1, 4)),
        slow("polarity", 3, EVERYTHING),
        slow("kgt5", 3, EVERYTHING),
        ("mrpc", 2, {"fused": True, "precision": "bf16", "clip": 0.5, "padding": "max", "max_steps": 7}),
        ("mrpc", 2, {"group_by_length": True, "batch_size": 16, "epochs": 2}),
        ("polarity", 1, {"group_by_length": True, "max_steps": 3}),
        ("kgt5", 2, {"optimizer": "adafactor", "mrr": True, "eval_limit": 9, "max_steps": 5}),
        slow("polarity", 4, {"batch_size": 128, "eval_limit": 3, "warmup_steps": 1, "epochs": 3}),
    ],
    ids=str,
)
def test_identical_with_options(tmp_path, workload, devices, options):
    result = train_all(tmp_path, workload, devices=devices, **options)
    assert result.metrics["a"]["examples"] == options.get("eval_limit", 61)
    batches = -(-403 // (options.get("batch_size", 8) * devices))
    whole = options.get("epochs", 2) * -(-batches // options.get("accumulate", 1))
    assert result.updates == options.get("max_steps", whole)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 3, 4])
@pytest.mark.parametrize("options", [*({name: value} for name, value in EVERYTHING.items()), EVERYTHING], ids=str)
@pytest.mark.parametrize("workload", ["mrpc", "polarity", "kgt5"])
@pytest.mark.sampled
def test_identical_with_each_option_on_each_number_of_ranks(tmp_path, workload, options, devices):
    assert train_all(tmp_path, workload, PACKAGES[:2], devices=devices, **options).metrics["a"]["examples"] == 61


def test_logs_and_the_exported_model(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    saving = SavingOptions(loss_steps=13, tensorboard=True)
    train_all(tmp_path, "mrpc", PACKAGES[:2], saving, devices=2)
    folders = [tmp_path / name / "out" for name in PACKAGES[:2]]
    logs = [list(csv.DictReader((folder / "metrics.csv").read_text().splitlines())) for folder in folders]
    assert logs[0] == logs[1]
    halves = [float(row["train_loss"]) for row in logs[0] if row["train_loss"]]
    epochs = json.loads((folders[0] / "result.json").read_text())["epochs"]
    assert [(halves[0] + halves[1]) / 2, (halves[2] + halves[3]) / 2] == pytest.approx(
        [e["train_loss"] for e in epochs]
    )
    tags = [set(EventAccumulator(str(folder / "tensorboard")).Reload().Tags()["scalars"]) for folder in folders]
    assert tags[0] == tags[1] == set(logs[0][0]) - {"step"}

    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0] / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folders[0] / "model")
    pairs = tokenizer(["the film"] * 2, ["the confirms repeats", "denies a disputes"], return_tensors="pt")
    assert model(**pairs).logits.argmax(-1).tolist() == [1, 0]

    again = train_all(tmp_path / "again", "mrpc", PACKAGES[:2], model=str(folders[1] / "model"), max_steps=2)
    assert again.metrics["a"]["accuracy"] == 1


def test_accelerate_refuses_ranks_that_would_train_apart(tmp_path):
    plan = make_plan("mrpc", recipe_options(preset="offline", devices=2))
    assert not forked.finish(forked.start(forked.backend("accelerate_impl", plan, tmp_path / "out"), tmp_path, ranks=1))
    assert "did not set up DDP on 2 ranks" in (tmp_path / "log").read_text()


@pytest.mark.real_data
@pytest.mark.network
@pytest.mark.parametrize(
    ("workload", "metric", "least", "examples"),
    [
        ("mrpc", "accuracy", 0.685, 408),
        slow("polarity", "accuracy", 0.74, 1067),
        pytest.param("kgt5", "hits@1", 0.02, 3654, marks=pytest.mark.slow),
    ],
)
def test_the_quick_preset_learns(tmp_path, real_data, workload, metric, least, examples):
    metrics = train_all(tmp_path, workload, PACKAGES[:2], preset="quick", devices=2, data=real_data).metrics["a"]
    assert metrics[metric] > least
    assert metrics["examples"] == examples


@pytest.mark.network
@pytest.mark.parametrize(
    ("workload", "options"),
    [
        ("kgt5", {"preset": "quick"}),
        ("polarity", {"model": "distilbert/distilbert-base-uncased"}),
        pytest.param("mrpc", {"model": "FacebookAI/roberta-base"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_hub_models(tmp_path, workload, options):
    if workload == "kgt5":
        for split in ("train", "valid"):
            (tmp_path / f"{split}.txt").write_text("Zoë Adair\tborn in\tLyon\nTomas Wu\tborn in\tOslo\n")
        options = options | {"data": tmp_path}
    train_all(tmp_path, workload, PACKAGES[:2], max_steps=2, batch_size=2, eval_limit=2, warmup_steps=0, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "lightning_impl/out/model")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "lightning_impl/out/model")
    assert max(tokenizer("Tomas Wu").input_ids) < config.vocab_size
    assert tokenizer.decode(tokenizer("Tomas Wu").input_ids, skip_special_tokens=True).lower() == "tomas wu"
