"""Checkpoints: exact resume on either backend, and what happens when things go wrong."""

import argparse
import json
import os
import random
import shutil
import time
from pathlib import Path

import forked
import pytest
import torch
from conftest import FIXTURES, recipe_options, slow
from safetensors.torch import load_file

from parity.compare.sketches import Tolerance
from parity.errors import RunFailed, UsageError
from parity.report.conclusion import conclude
from parity.report.terminal import render
from parity.training import checkpoints
from parity.training.plan import SavingOptions
from parity.training.planning import make_plan
from parity.verify.resuming import compare_resumed
from parity.workloads.run_contract import build_model

BACKENDS = ("lightning_impl", "accelerate_impl")


def plan_for(workload="mrpc", saving=None, **options):
    return make_plan(workload, recipe_options(preset="offline", **options), SavingOptions(**(saving or {})))


def begin(package, plan, out):
    return forked.start(forked.backend(package, plan, out, export=True), out, plan.recipe.ranks)


def train(package, plan, out):
    assert forked.finish(begin(package, plan, out)), (out / "log").read_text()[-2000:]
    return ending(out)


def ending(out):
    result = json.loads((out / "result.json").read_text())
    epochs = [{name: value for name, value in epoch.items() if name != "seconds"} for epoch in result["epochs"]]
    return checkpoints.file_digest(out / "model/model.safetensors"), result["updates"], result["metrics"], epochs


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("workload", "options", "mid_epoch", "epoch_end"),
    [
        slow("mrpc", {"devices": 2}, 31, 26),
        slow("mrpc", {"devices": 3, "accumulate": 3, "num_workers": 1}, 8, 6),
        slow("polarity", {"devices": 3}, 5, 17),
        slow("kgt5", {"devices": 2, "accumulate": 4, "num_workers": 1, "optimizer": "adafactor"}, 9, 7),
    ],
    ids=str,
)
def test_all_four_directions_are_exact(tmp_path, workload, options, mid_epoch, epoch_end):
    plan = plan_for(workload, {"save_steps": 1, "max_checkpoints": 99}, **options)
    expected = [train(package, plan, tmp_path / package) for package in BACKENDS]
    assert expected[0] == expected[1]
    for writer in BACKENDS:
        for update in (mid_epoch, epoch_end):
            resumed = plan_for(workload, {"resume": tmp_path / writer / f"checkpoints/step-{update:08d}"})
            for reader in BACKENDS:
                assert train(reader, resumed, tmp_path / f"{writer}-{update}-{reader}") == expected[0]


def test_the_recorder_sees_all_four_directions_resume(tmp_path):
    def recorded(package, plan, name):
        return forked.record(forked.backend(package, plan, tmp_path / name / "out"), tmp_path / name, 2)

    for writer in BACKENDS:
        whole = recorded(writer, plan_for(saving={"save_steps": 30}, devices=2, max_steps=34), writer)
        plan = plan_for(saving={"resume": tmp_path / writer / "out/checkpoints/step-00000030"}, max_steps=34)
        for reader in BACKENDS:
            result = conclude(compare_resumed(whole, recorded(reader, plan, writer + reader), Tolerance(), None, []))
            assert (result.verdict, result.about.resumed_after) == ("identical", 30), render(result)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, train(
        "lightning_impl", plan_for(saving={"save_steps": 10, "max_checkpoints": 3, "loss_steps": 7}, devices=2), out
    )


def test_only_the_newest_checkpoints_are_kept(finished):
    assert list(checkpoints.list_checkpoints(finished[0] / "checkpoints")) == [40, 50, 52]


def test_an_early_stop_is_a_prefix_of_the_whole_run(tmp_path, finished):
    assert train("accelerate_impl", plan_for(saving={"loss_steps": 7}, devices=2, max_steps=9), tmp_path)[1] == 9
    assert train("lightning_impl", plan_for(saving={"resume": tmp_path, "loss_steps": 7}), tmp_path) == finished[1]
    rows = [(folder / "metrics.csv").read_text().splitlines() for folder in (tmp_path, finished[0])]
    assert [row for row in rows[0] if not row.startswith("9,")] == rows[1]


@pytest.mark.parametrize("package", BACKENDS)
def test_resuming_a_finished_run_only_evaluates(tmp_path, finished, package):
    assert train(package, plan_for(saving={"resume": finished[0]}), tmp_path) == finished[1]


@pytest.mark.parametrize(
    ("workload", "options", "named"),
    [
        ("polarity", {}, "workload"),
        ("mrpc", {"devices": 3}, "number of ranks"),
        ("mrpc", {"seed": 1}, "--seed was 42"),
        ("mrpc", {"learning_rate": 0.1, "batch_size": 2}, "--batch-size.*--learning-rate"),
        ("mrpc", {"epochs": 3}, "--epochs"),
        ("mrpc", {"max_steps": 5}, "already at update 52"),
        ("mrpc", {"data": Path("other.csv")}, "the data set"),
    ],
)
def test_a_conflict_is_refused_by_name(finished, workload, options, named):
    Path("other.csv").write_text("sentence1,sentence2,label\n" + "a,b,1\n" * 20)
    with pytest.raises(UsageError, match=named):
        plan_for(workload, {"resume": finished[0]}, **options)


def test_a_damaged_checkpoint_is_reported_and_passed_over(tmp_path, finished):
    shutil.copytree(finished[0] / "checkpoints", tmp_path / "checkpoints")
    weights = tmp_path / "checkpoints/step-00000052/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    (tmp_path / "checkpoints/step-00000050/state.json").write_text("{")
    plan = plan_for(saving={"resume": tmp_path})
    assert plan.start.endswith("40")
    assert ["damaged" in notice for notice in plan.notices] == [True, True]
    assert train("accelerate_impl", plan, tmp_path) == finished[1]


def test_a_newer_format_is_refused(tmp_path, finished):
    state = shutil.copytree(finished[0] / "checkpoints", tmp_path / "checkpoints") / "step-00000052/state.json"
    state.write_text(state.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(UsageError, match="Upgrade Parity"):
        plan_for(saving={"resume": tmp_path})


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    plan = plan_for(saving={"resume": FIXTURES / "checkpoint-1"})
    _, updates, metrics, _ = train("lightning_impl", plan, tmp_path)
    assert (updates, metrics["accuracy"]) == (52, 1)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkill_at_any_moment_loses_nothing(tmp_path, kills):
    options, saving = {"devices": 2, "epochs": kills // 2}, {"save_steps": 1, "max_checkpoints": 2}
    expected = train("accelerate_impl", plan_for(**options), tmp_path / "whole")
    out, moments, plan = tmp_path / "killed", random.Random(0), plan_for(saving=saving, **options)
    for kill in range(kills):
        before = max(checkpoints.list_checkpoints(out / "checkpoints"), default=0)
        processes = begin(BACKENDS[kill % 2], plan, out)
        while processes[0].is_alive() and max(checkpoints.list_checkpoints(out / "checkpoints"), default=0) == before:
            time.sleep(0.002)
        time.sleep(moments.random() / 10)
        while kill % 2 and processes[0].is_alive() and not any((out / "checkpoints").glob("*.partial")):
            pass  # Every other kill falls inside a save.
        for process in processes:
            process.kill()
        forked.finish(processes)
        plan = plan_for(saving=saving | {"resume": out})
        assert plan.notices == []
    assert train("lightning_impl", plan, out) == expected


def test_a_full_disk_keeps_the_earlier_checkpoints(tmp_path, finished):
    folder = shutil.copytree(finished[0] / "checkpoints", tmp_path / "checkpoints")

    def fill_the_disk(scratch):
        (scratch / checkpoints.WEIGHTS).symlink_to("/dev/full")
        (scratch / checkpoints.WEIGHTS).write_bytes(b"weights")

    with pytest.raises(RunFailed, match=r"No space left on device.*earlier checkpoints are kept"):
        checkpoints.write(folder, 60, {}, fill_the_disk, keep=1)
    assert [checkpoints.read_state(path)["position"]["update"] for path in sorted(folder.iterdir())] == [40, 50, 52]


def test_load_checkpoint_goes_on_with_other_ranks(tmp_path, finished):
    shutil.copytree(finished[0] / "checkpoints", "models/mine")
    plan = plan_for(saving={"load_checkpoint": Path("mine/step-00000040")}, devices=1, max_steps=42)
    endings = [train(package, plan, tmp_path / package) for package in BACKENDS]
    assert endings[0] == endings[1]
    assert (endings[0][1], endings[0][2]["accuracy"]) == (42, 1)
    assert load_file(tmp_path / "lightning_impl/checkpoints/step-00000042/optimizer.safetensors")["0.step"] == 42


def original_checkpoint(optimizer):
    plan = plan_for("kgt5", optimizer=optimizer, seed=42)
    model = build_model(plan.workload)
    stepper = plan.workload.build_optimizer(model)
    model(input_ids=torch.tensor([[4, 5]]), labels=torch.tensor([[6]])).loss.backward()
    stepper.step()
    weights = {f"module.{name}": value for name, value in model.state_dict().items()}
    return {
        "steps": 5000,
        "model": weights,
        "optimizer": stepper.state_dict(),
        "loss": 1.0,
        "args": argparse.Namespace(a=1),
    }


@pytest.mark.parametrize("optimizer", ["adam", "adafactor"])
def test_the_original_scripts_checkpoints_load(tmp_path, optimizer):
    saved = original_checkpoint(optimizer)
    torch.save(saved, "5000.pt")
    plan = plan_for(
        "kgt5", {"load_checkpoint": Path("5000.pt")}, optimizer=optimizer, max_steps=5001, learning_rate=1e-9
    )
    assert train("lightning_impl", plan, tmp_path / "out")[1] == 5001
    kept = tmp_path / "out/checkpoints/step-00005001"
    assert torch.allclose(
        load_file(kept / checkpoints.WEIGHTS)["shared.weight"], saved["model"]["module.shared.weight"]
    )
    assert (checkpoints.read_state(kept)["optimizer"] | load_file(kept / checkpoints.OPTIMIZER))["0.step"] == 2


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_pt_file_that_does_not_fit_is_refused():
    saved = original_checkpoint("adam")
    torch.save(saved["model"], "bare.pt")
    assert plan_for("kgt5", {"load_checkpoint": Path("bare.pt")}).start
    for content, workload, message in [
        (saved | {"args": Trap()}, "kgt5", "not safe to load"),
        ([1, 2], "kgt5", "neither a state dict"),
        (saved, "mrpc", "does not fit this model"),
        (original_checkpoint("adafactor"), "kgt5", "state of adafactor"),
    ]:
        torch.save(content, "odd.pt")
        with pytest.raises(UsageError, match=message):
            plan_for(workload, {"load_checkpoint": Path("odd.pt")})
    assert not Path("sprung").exists()
