"""From options to a plan. Whatever can be refused is refused here, before any rank starts."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from parity.console import plural, say
from parity.errors import Unavailable, UsageError
from parity.launch.devices import choose_accelerator
from parity.training.checkpoint import resume
from parity.training.options import SavingOptions
from parity.training.plan import Plan
from parity.training.trial import survey
from parity.workloads.options import RecipeOptions
from parity.workloads.registry import anchored, load
from parity.workloads.settling import make_recipe


def make_plan(
    reference: str, options: RecipeOptions, saving: SavingOptions | None = None, nodes: int = 1, fall_back: bool = True
) -> Plan:
    """A plan that still lacks its run folder. Data is fetched and prepared on the way."""
    saving, kind, named = saving or SavingOptions(), load(reference), options.named()
    options.check()
    saving.check()
    if saving.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the tensorboard package: pip install tensorboard")
    resumed, notices = resume.newest(saving.resume) if saving.resume else (None, [])
    if resumed:
        options = resume.inherit(reference, options, resumed.recipe)
        saving = replace(saving, **{name: getattr(saving, name) or value for name, value in resumed.saving.items()})
    accelerator = choose_accelerator(options.accelerator, options.devices or 1)
    recipe, fallback = make_recipe(reference, options, accelerator, nodes), None
    if resumed:
        resume.check_recipe(kind, recipe, resumed)
    try:
        prepared = survey(reference, recipe, list(named))
    except Unavailable as error:
        if not fall_back or options.preset or saving.load_checkpoint or not (preset := kind._fallback(named)):
            raise _with_advice(error) from None
        recipe, fallback = make_recipe(reference, replace(options, preset=preset), accelerator, nodes), str(error)
        try:
            prepared = survey(reference, recipe, list(named))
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
        plan.notices.extend(resume.check_data(prepared, resumed))
        plan = replace(plan, start=str(resumed.folder), exact=True)
    if saving.load_checkpoint or (resumed and plan.start and resumed.code != prepared.code):
        from parity.training.checkpoint.loose import check_fit

        path = resume.locate(saving.load_checkpoint, "--load-checkpoint") if saving.load_checkpoint else plan.start
        plan = replace(plan, start=str(check_fit(Path(path or ""), plan)))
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
