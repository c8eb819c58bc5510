"""From options to a plan. Whatever can be refused is refused here, before any rank starts."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from parity.console import plural, say
from parity.errors import UsageError
from parity.launch.devices import choose_accelerator
from parity.training.checkpoint import resume
from parity.training.options import SavingOptions
from parity.training.plan import Plan
from parity.workloads.options import RecipeOptions
from parity.workloads.prepare import find_sources, prepare
from parity.workloads.recipe import make_recipe
from parity.workloads.sources import Unavailable


def make_plan(
    workload: str, options: RecipeOptions, saving: SavingOptions | None = None, nodes: int = 1, fall_back: bool = True
) -> Plan:
    """A plan that still lacks its run folder. Data is fetched and prepared on the way."""
    saving = saving or SavingOptions()
    options.check(workload)
    saving.check()
    if saving.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the tensorboard package: pip install tensorboard")
    resumed, notices = resume.newest(saving.resume) if saving.resume else (None, [])
    if resumed:
        options = resume.inherit(workload, options, resumed.recipe)
        saving = replace(saving, **{name: getattr(saving, name) or value for name, value in resumed.saving.items()})
    accelerator = choose_accelerator(options.accelerator, options.devices or 1)
    recipe, fallback = make_recipe(workload, options, accelerator, nodes), None
    if resumed:
        resume.check_recipe(recipe, resumed)
    try:
        sources = find_sources(recipe)
    except Unavailable as error:
        if not fall_back or options.preset or options.dataset or options.model_size or saving.load_checkpoint:
            raise _with_advice(error) from None
        recipe, fallback = make_recipe(workload, replace(options, preset="offline"), accelerator, nodes), str(error)
        try:
            sources = find_sources(recipe)
        except Unavailable as named:
            raise _with_advice(named) from None
        say(f"Using the offline preset: {fallback}.")
    prepared = prepare(recipe, sources)
    plan = Plan(
        recipe,
        prepared,
        save_steps=saving.save_steps or (5000 if workload == "kgt5" else None),
        max_checkpoints=saving.max_checkpoints or Plan.max_checkpoints,
        loss_steps=saving.loss_steps or (500 if workload == "kgt5" else 50),
        tensorboard=saving.tensorboard,
        fallback=fallback,
        notices=notices + prepared.notices,
        words=replace(options, preset=recipe.preset).words(),  # type: ignore[arg-type]
    )
    if options.dataset and options.data and Path(prepared.source).name.lower() != options.dataset.lower():
        plan.notices.append(f"--data holds a graph itself, so --dataset {options.dataset} chose nothing.")
    if resumed and resumed.folder:
        resume.check_data(prepared, resumed)
        plan = replace(plan, start=str(resumed.folder), exact=True)
    elif saving.load_checkpoint:
        from parity.training.checkpoint.loose import check_fit

        plan = replace(plan, start=str(check_fit(resume.locate(saving.load_checkpoint, "--load-checkpoint"), plan)))
    for notice in plan.notices:
        say(notice)
    return plan


def _with_advice(error: Unavailable) -> UsageError:
    local = "--data with a local copy" if "data set" in str(error) else "--model with a local folder"
    return UsageError(f"{error}. Check the name and the network, give {local}, or use --preset offline.")


def headline(plan: Plan) -> str:
    recipe, facts = plan.recipe, plan.describe()
    ranks = plural(recipe.ranks, f"{recipe.accelerator.upper()} rank")
    return (
        f"{recipe.workload}, {recipe.preset} preset, on {ranks}\n  model: {facts['model']}\n"
        f"  data:  {facts['data']} ({plan.prepared.train:,} to train, {plan.prepared.validation:,} to evaluate)"
    )
