"""Starts a plan's ranks, once every machine has agreed to it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from parity.errors import UsageError
from parity.launch.devices import choose_accelerator
from parity.launch.nodes import Peers
from parity.launch.process import Command
from parity.launch.torchrun import torchrun
from parity.storage import CLAIM
from parity.training import forking
from parity.training.plan import Plan
from parity.training.trial import survey
from parity.workloads.options import RecipeOptions, flag
from parity.workloads.registry import BUILT_IN
from parity.workloads.settling import make_recipe

_FOR_BUILT_IN = ("transformers.modeling_utils", "transformers.models.auto.modeling_auto")
"""A user's workload is imported only in its ranks, since it may start threads."""


def ranks_command(package: str, plan: Plan, peers: Peers | None = None) -> Command:
    """torchrun for every backend, since each framework's own launcher picks other threads, or no group at all."""
    recipe, launcher, program = plan.recipe, ["torch.distributed.run"], ["-m", package]
    if recipe.accelerator == "cpu" and sys.platform == "linux":  # Neither CUDA nor macOS survives a fork.
        modules = [f"{package}.train", *(_FOR_BUILT_IN if recipe.workload in BUILT_IN else ())]
        launcher, program = [forking.__name__, "--import", ",".join(modules)], [forking.PATH, package]
    words = [*program, "--plan", str(plan.save())]
    return torchrun(words, recipe.devices, recipe.threads, peers or Peers(), recipe.accelerator, launcher)


def same_plan(peers: Peers, settle: Callable[[], Plan], workload: str, options: RecipeOptions) -> Plan:
    """The leader settles the plan. The others check that they were asked for the same, and can carry it out."""
    plan = Plan.loads(peers.together(lambda: settle().dumps() if peers.leads else "")[0])
    peers.together(lambda: "" if peers.leads else _check(plan, workload, options))
    return plan


def _check(plan: Plan, workload: str, options: RecipeOptions) -> str:
    recipe = plan.recipe
    mine = make_recipe(workload, replace(options, preset=options.preset or recipe.preset), recipe.accelerator).values()
    asked = ["workload", *(name for name, value in options.named().items() if not isinstance(value, Path))]
    if other := [flag(name) for name in asked if recipe.values().get(name) != mine[name]]:
        raise UsageError(f"{', '.join(other)} must be the same on every machine.")
    if not Path(plan.out, CLAIM).exists():
        raise UsageError(f"the run folder {plan.out} is not visible. Put --out on storage that all machines share.")
    choose_accelerator(plan.recipe.accelerator, plan.recipe.devices)
    here = survey(plan.reference, recipe, [])
    if replace(here, source=plan.prepared.source) != plan.prepared:
        raise UsageError("the data, the model or the caches differ from machine 0's, in content or in path.")
    return ""
