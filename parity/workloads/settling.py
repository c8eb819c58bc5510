"""From a workload's presets and the user's options to a recipe, and from that to the workload itself."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from parity.errors import UsageError
from parity.workloads.interface import Workload
from parity.workloads.options import RecipeOptions, flag
from parity.workloads.recipe import Prepared, Recipe
from parity.workloads.registry import blamed, load, name_of

_NOT_FOR_PRESETS = ("preset", "devices", "accelerator", "own")


def _quotas(root: Path, own: Path) -> Iterator[float]:
    """In cores: those of this process's cgroup and its parents, or of the first version's one."""
    with suppress(OSError):
        group = Path(own.read_text().rpartition("0::/")[2].strip())
        for folder in (root / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):
                quota, period = map(int, (folder / "cpu.max").read_text().split())
                yield quota / period
    with suppress(OSError, ValueError):
        yield int((root / "cpu/cpu.cfs_quota_us").read_text()) / int((root / "cpu/cpu.cfs_period_us").read_text())


def cores(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *(max(1, int(quota)) for quota in _quotas(root, own) if quota > 0)])


def _typed(kind: type, name: str, value: Any) -> Any:
    """Raises for a value of another type than the field's."""
    hint = bool if name == "shuffle" else get_type_hints(kind)[name]
    return msgspec.convert(_plain(value), hint, dec_hook=lambda _, text: Path(text))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return str(value.expanduser().absolute()) if isinstance(value, Path) else value


def _preset(reference: str, preset: str, ranks: int) -> dict[str, Any]:
    kind = load(reference)
    if preset not in kind.presets:
        raise UsageError(f"--preset must be one of {', '.join(kind.presets)}, not {preset!r}.")
    owners: dict[str, type] = {each.name: owner for owner in (RecipeOptions, kind) for each in fields(owner)}
    owners = {name: owner for name, owner in owners.items() if name not in _NOT_FOR_PRESETS} | {"shuffle": Recipe}
    with blamed(reference, "presets"):
        values = {name: value(ranks) if callable(value) else value for name, value in kind.presets[preset].items()}
        for name, value in values.items():
            if name not in owners:
                raise UsageError(f"{preset} sets {name}, and can set only {', '.join(owners)}.")
            try:
                values[name] = _typed(owners[name], name, value)
            except msgspec.ValidationError as error:
                raise UsageError(f"{preset} sets {name} to {value!r}: {error}.") from None
        RecipeOptions().with_values(**values).check()
    return values


def make_recipe(reference: str, options: RecipeOptions, accelerator: str, nodes: int = 1) -> Recipe:
    kind, devices = load(reference), options.devices or 1
    preset = options.preset or next(iter(kind.presets))
    values: dict[str, Any] = {each.name: each.default for each in fields(kind)}
    if unknown := options.own.keys() - values.keys():
        raise UsageError(f"{reference} has no option {', '.join(sorted(map(flag, unknown)))}.")
    values |= {"threads": max(1, cores() // devices), "decay": kind.decay is not Workload.decay}
    values |= kind._choose(_preset(reference, preset, devices * nodes), options.named())
    values |= {"preset": preset, "devices": devices, "ranks": devices * nodes, "accelerator": accelerator}
    recipe = Recipe.of({"workload": name_of(reference)} | {name: _plain(value) for name, value in values.items()})
    _check(recipe)
    return recipe


def _check(recipe: Recipe) -> None:
    adafactor, own_rate = recipe.optimizer == "adafactor", recipe.learning_rate is None
    fp16 = recipe.precision == "fp16"
    rules = {
        f"--optimizer {recipe.optimizer} needs a --learning-rate": own_rate and not adafactor,
        "--warmup-steps needs a --learning-rate, as Adafactor otherwise sets its own": own_rate and recipe.warmup_steps,
        "--fused needs --optimizer adam or adamw": recipe.fused and adafactor,
        "--precision fp16 needs CUDA; on a CPU use bf16": fp16 and recipe.accelerator == "cpu",
        "--fused cannot go with both fp16 and --clip, as Lightning would clip scaled gradients": (
            fp16 and recipe.fused and recipe.clip
        ),
    }
    if problems := [message for message, broken in rules.items() if broken]:
        raise UsageError("; ".join(problems) + ".")


def instantiate(reference: str, recipe: Recipe, prepared: Prepared | None = None) -> Workload:
    kind = load(reference)
    workload = kind.__new__(kind)
    vars(workload).update(_recipe=recipe, _prepared=prepared)  # Already, for a `__post_init__`.
    with blamed(reference):
        kind.__init__(workload, **{name: _typed(kind, name, value) for name, value in recipe.own.items()})
    return workload
