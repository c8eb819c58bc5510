"""From a command line's options and a workload's presets to a recipe, and from that to the workload itself."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import msgspec
import tyro

from parity.cli import Flat, parse
from parity.errors import UsageError
from parity.workloads.interface import Prepared, Recipe, Workload
from parity.workloads.registry import CHOICES, is_reference, load, name_of, user_code

_RANGES = {
    "devices": (1, 256),
    "threads": (1, 1024),
    "seed": (0, 2**31 - 1),
    "epochs": (1, 100_000),
    "max_steps": (1, 10**12),
    "batch_size": (1, 65_536),
    "warmup_steps": (0, 10**12),
    "accumulate": (1, 65_536),
    "num_workers": (0, 256),
    "eval_limit": (1, 10**12),
}
T = TypeVar("T")
Named = Annotated[
    T,
    tyro.conf.Positional,
    tyro.conf.arg(metavar="WORKLOAD", help=f"{CHOICES}. With one, --help lists its own options too."),
]
_NOT_FOR_PRESETS = ("preset", "devices", "accelerator", "own")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value)] if isinstance(value, tuple | list) else [f"{flag(name)}={value}"]


@dataclass(frozen=True)
class RecipeOptions:
    """What to train. Options that you leave out come from the preset."""

    preset: str | None = None
    """One of the workload's. Built in: quick (default), full (the original recipe) and offline (all generated)."""
    devices: int | None = None
    """Ranks on each machine. Default: 1."""
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] | None = None
    """Default: auto, which is CUDA where there is a GPU."""
    threads: int | None = None
    """CPU threads for each rank. Default: the cores divided by the ranks, and 1 for the offline preset."""
    seed: int | None = None
    """Seeds the weights, the order of examples and dropout."""
    epochs: int | None = None
    """Passes over the training data."""
    max_steps: int | None = None
    """Stop after this many updates. The schedule keeps its whole length."""
    batch_size: int | None = None
    """Examples in a batch, for one device."""
    learning_rate: float | None = None
    """Used as it is, on any number of ranks."""
    warmup_steps: int | None = None
    """Updates over which the learning rate rises from zero."""
    optimizer: Literal["adamw", "adam", "adafactor"] | None = None
    """With its defaults, unless the workload builds it otherwise."""
    fused: bool = False
    """Use torch's fused Adam kernel."""
    accumulate: int | None = None
    """Batches in each update."""
    clip: float | None = None
    """Clip gradients to this norm."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """bf16 and fp16 are mixed precision. fp16 needs CUDA."""
    num_workers: int | None = None
    """Loader processes for each rank."""
    eval_limit: int | None = None
    """Evaluate only the first N validation examples."""
    own: tyro.conf.Suppress[dict[str, Any]] = field(default_factory=dict)
    """Those of the workload's own options that the user gave."""

    def named(self) -> dict[str, Any]:
        """The options that the user gave."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "own"}
        return {name: value for name, value in values.items() if value is not None and value is not False} | self.own

    def with_values(self, **values: Any) -> "RecipeOptions":
        common = {each.name for each in fields(self)} & values.keys()
        own = self.own | {name: value for name, value in values.items() if name not in common}
        return replace(self, **{name: values[name] for name in common}, own=own)

    def words(self) -> list[str]:
        """These options as command-line words."""
        return [word for name, value in self.named().items() for word in _words(name, value)]

    def check(self) -> None:
        named, problems = self.named(), []
        for name, (low, high) in _RANGES.items():
            if name in named and not low <= getattr(self, name) <= high:
                problems.append(f"{flag(name)} must be from {low} to {high:,}, not {named[name]}")
        for name in ("learning_rate", "clip"):
            if name in named and not 0 < getattr(self, name) < math.inf:
                problems.append(f"{flag(name)} must be a number above 0, not {named[name]}")
        if problems:
            raise UsageError("; ".join(problems) + ".")


def find_workload(words: list[str]) -> str | None:
    """A word that follows a flag may be its value, so any other comes first."""
    found = [(before, word) for before, word in zip(["", *words], words, strict=False) if is_reference(word)]
    found.sort(key=lambda pair: pair[0].startswith("--") and "=" not in pair[0])
    return found[0][1] if found else None


def _names(kind: Any) -> set[str]:
    return {
        name for key, hint in get_type_hints(kind).items() for name in (_names(hint) if is_dataclass(hint) else [key])
    }


def parse_with_workload(kind: type[T], words: list[str], program: str, reference: str | None = None) -> T:
    """Parses a command line that names a workload, whose own options are known only once it has been found.

    `kind` has a `workload`, and a `recipe` into which those options go.
    """
    if (reference := reference or find_workload(words)) is None:
        # An unknown workload's options would be refused first, which is not the cause.
        if words and not words[0].startswith("-"):
            load(words[0])
        args: Any = parse(kind, words, program)
        return parse_with_workload(kind, words, program, args.workload) if args.workload else args
    workload = load(reference)
    for name in sorted((_names(kind) | {"help"}) & {each.name for each in fields(workload)}):
        with user_code(reference, name):
            raise UsageError(f"the name {name} is Parity's own. Rename it.")
    # tyro builds an instance to hold the options, and the user's `__post_init__` would run before there is a recipe.
    inert = type(workload.__name__, (workload,), {"__post_init__": lambda self: None, "__doc__": "The workload's own."})
    more = [("own", Flat[inert], field(kw_only=True))] if fields(workload) else []  # type: ignore[misc, valid-type]
    whole = make_dataclass(kind.__name__, more, bases=(kind,), frozen=True, namespace={"__doc__": kind.__doc__})
    args = parse(whole, words, program)
    if args.workload and args.workload != reference:
        return parse_with_workload(kind, words, program, args.workload)
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    named = (each.name for each in fields(workload) if given & {flag(each.name), flag(f"no_{each.name}")})
    recipe = replace(args.recipe, own={name: getattr(args.own, name) for name in named})
    return kind(
        **{each.name: getattr(args, each.name) for each in fields(args) if each.name != "own"} | {"recipe": recipe}
    )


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
    with user_code(reference, "presets"):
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
    _refuse_conflicts(recipe)
    return recipe


def _refuse_conflicts(recipe: Recipe) -> None:
    adafactor, own_rate = recipe.optimizer == "adafactor", recipe.learning_rate is None
    fp16 = recipe.precision == "fp16"
    rules = {
        f"--optimizer {recipe.optimizer} needs a --learning-rate": own_rate and not adafactor,
        "--warmup-steps needs a --learning-rate, as Adafactor otherwise sets its own": own_rate and recipe.warmup_steps,
        "--fused needs --optimizer adam or adamw": recipe.fused and adafactor,
        "--precision fp16 needs CUDA; on a CPU use bf16": fp16 and recipe.accelerator == "cpu",
    }
    if problems := [message for message, broken in rules.items() if broken]:
        raise UsageError("; ".join(problems) + ".")


def instantiate(reference: str, recipe: Recipe, prepared: Prepared | None = None) -> Workload:
    kind = load(reference)
    workload = kind.__new__(kind)
    vars(workload).update(_recipe=recipe, _prepared=prepared)  # Already, for a `__post_init__`.
    with user_code(reference):
        kind.__init__(workload, **{name: _typed(kind, name, value) for name, value in recipe.own.items()})
    return workload
