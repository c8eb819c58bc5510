"""From options to a plan that every machine has agreed to. Whatever can be refused is refused here, before launch."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from parity.console import say
from parity.errors import Unavailable, UsageError
from parity.launch.nodes import Peers
from parity.launch.torchrun import choose_accelerator
from parity.storage import CLAIM
from parity.training import checkpoints
from parity.training.plan import Plan, SavingOptions
from parity.workloads.interface import Prepared, Recipe
from parity.workloads.options import RecipeOptions, flag, instantiate, make_recipe
from parity.workloads.registry import anchored, load
from parity.workloads.text.sources import local_option


def make_plan(
    reference: str, options: RecipeOptions, saving: SavingOptions | None = None, nodes: int = 1, fall_back: bool = True
) -> Plan:
    """A plan that still lacks its run folder. Data is fetched and prepared on the way."""
    saving, kind, named = saving or SavingOptions(), load(reference), options.named()
    options.check()
    saving.check()
    if saving.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the tensorboard package: pip install tensorboard")
    resumed, notices = checkpoints.newest(saving.resume) if saving.resume else (None, [])
    if resumed:
        options = checkpoints.inherit(reference, options, resumed.recipe)
        saving = replace(saving, **{name: getattr(saving, name) or value for name, value in resumed.saving.items()})
    accelerator = choose_accelerator(options.accelerator, options.devices or 1)
    recipe, fallback = make_recipe(reference, options, accelerator, nodes), None
    if resumed:
        checkpoints.check_recipe(kind, recipe, resumed)
    try:
        prepared = _prepare(reference, recipe, list(named))
    except Unavailable as error:
        if not fall_back or options.preset or saving.load_checkpoint or not (preset := kind._fallback(named)):
            raise _with_advice(error) from None
        recipe, fallback = make_recipe(reference, replace(options, preset=preset), accelerator, nodes), str(error)
        try:
            prepared = _prepare(reference, recipe, list(named))
        except Unavailable as again:
            raise _with_advice(again) from None
        say(f"Using the {preset} preset: {fallback}.")
    plan = Plan(
        anchored(reference),
        recipe,
        prepared,
        save_steps=saving.save_steps or kind._saving.get("save_steps"),
        max_checkpoints=saving.max_checkpoints or Plan.max_checkpoints,
        loss_steps=saving.loss_steps or kind._saving.get("loss_steps", Plan.loss_steps),
        tensorboard=saving.tensorboard,
        fallback=fallback,
        notices=notices + prepared.notices,
        words=[reference, *replace(options, preset=recipe.preset).words()],
    )
    if resumed and resumed.folder:
        plan.notices.extend(checkpoints.check_data(prepared, resumed))
        plan = replace(plan, start=str(resumed.folder), exact=True)
    if saving.load_checkpoint or (resumed and plan.start and resumed.code != prepared.code):
        from parity.training.state import check_fit

        path = checkpoints.locate(saving.load_checkpoint, "--load-checkpoint") if saving.load_checkpoint else plan.start
        plan = replace(plan, start=str(check_fit(Path(path or ""), plan)))
    for notice in plan.notices:
        say(notice)
    return plan


def _with_advice(error: Unavailable) -> UsageError:
    local = local_option(str(error))
    return UsageError(f"{error}. Check the name and the network, give {local}, or use --preset offline.")


def _prepare(reference: str, recipe: Recipe, named: list[str]) -> Prepared:
    """Finds out what a plan must know of a workload. A user's is tried in a process of its own.

    `named` has the options that the user gave, which the workload must not ignore.
    """
    if known := instantiate(reference, recipe)._survey():
        return known
    # If this launcher is itself being recorded, the trial must not pass for training.
    env = {name: value for name, value in os.environ.items() if name not in ("PARITY_RECORD", "RANK", "WORLD_SIZE")}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trial.json")
        file.write_text(json.dumps({"reference": anchored(reference), "recipe": recipe.values(), "named": named}))
        words = [sys.executable, "-Pm", "parity.training.trial", str(file)]
        status = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, stdout=2).returncode
        answer = json.loads(file.read_text())
    if "prepared" not in answer:
        raise UsageError(
            answer.get("error") or f"{reference} ended its process on a trial batch, with status {status}."
        )
    return Prepared(**answer["prepared"])


def same_plan(peers: Peers, settle: Callable[[], Plan], workload: str, options: RecipeOptions) -> Plan:
    """The leader settles the plan. The others check that they were asked for the same, and can carry it out."""
    plan = Plan.loads(peers.together(lambda: settle().dumps() if peers.leads else "")[0])
    peers.together(lambda: "" if peers.leads else _check_on_this_machine(plan, workload, options))
    return plan


def _check_on_this_machine(plan: Plan, workload: str, options: RecipeOptions) -> str:
    recipe = plan.recipe
    mine = make_recipe(workload, replace(options, preset=options.preset or recipe.preset), recipe.accelerator).values()
    asked = ["workload", *(name for name, value in options.named().items() if not isinstance(value, Path))]
    if other := [flag(name) for name in asked if recipe.values().get(name) != mine[name]]:
        raise UsageError(f"{', '.join(other)} must be the same on every machine.")
    if not Path(plan.out, CLAIM).exists():
        raise UsageError(f"the run folder {plan.out} is not visible. Put --out on storage that all machines share.")
    choose_accelerator(plan.recipe.accelerator, plan.recipe.devices)
    here = _prepare(plan.reference, recipe, [])
    if replace(here, source=plan.prepared.source) != plan.prepared:
        raise UsageError("the data, the model or the caches differ from machine 0's, in content or in path.")
    return ""
