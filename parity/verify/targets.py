"""What `check`, `upgrade` and `bisect` run: a workload on both backends, or a user's command."""

import os
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from parity.errors import UsageError
from parity.launch.process import Command
from parity.launch.sides import BACKENDS, Side, command_side
from parity.launch.staging import search_path
from parity.packages.environments import Environment, interpreter_of
from parity.trace.manifest import redacted
from parity.training.plan import Plan
from parity.training.planning import make_plan
from parity.workloads.options import RecipeOptions, flag


@dataclass
class Target:
    workload: str | None = None
    recipe: RecipeOptions = field(default_factory=RecipeOptions)
    command: Command | None = None

    def __post_init__(self) -> None:
        if (self.workload is None) == (self.command is None):
            raise UsageError("give one target: a workload (mrpc, polarity or kgt5), or -- and then your own command.")
        if self.command and (unused := [flag(name) for name in self.recipe.named() if name != "max_steps"]):
            raise UsageError(f"{', '.join(unused)} is for a workload. Give your command its own options, after --.")

    @cached_property
    def plan(self) -> Plan | None:
        """These verbs gate CI, so they never fall back to another preset."""
        return make_plan(self.workload, self.recipe, fall_back=False) if self.workload else None

    @property
    def max_steps(self) -> int | None:
        """A workload stops itself, and evaluates when it does."""
        return self.recipe.max_steps if self.command else None

    @property
    def interpreter(self) -> str:
        return interpreter_of(self.command.words) if self.command else sys.executable

    def sides_in(self, environment: Environment, tag: str) -> dict[str, Side]:
        """By name: `command`, or each backend's."""
        if self.command:
            side = command_side(self.command)
            return {"command": _within(side, environment, f"{side.label} ({tag})", must_import=True)}
        assert self.workload and self.plan
        words = [self.workload, *replace(self.recipe, preset=self.recipe.preset or "quick").words()]
        return {name: _within(_alone(name, words), environment, f"{name} ({tag})") for name in BACKENDS}


def _alone(name: str, words: list[str]) -> Side:
    """Through the backend's own launcher, which prepares the data with the packages under test."""
    start = ["-m", BACKENDS[name], *words]
    return Side(
        name,
        redacted(["python", *start]),
        lambda work: Command([sys.executable, *start, f"--out={work / 'run'}", "--timeout=1e9"]),
    )


def _within(side: Side, environment: Environment, label: str, must_import: bool = False) -> Side:
    def command(work: Path) -> Command:
        plain = side.command(work)
        if environment.folder is None:
            return plain
        path = search_path(environment.folder, then=(os.environ | plain.env).get("PYTHONPATH"))
        return replace(plain, env=plain.env | {"PYTHONPATH": path, "PARITY_ENVIRONMENT": environment.folder.name})

    return Side(label, side.words, command, environment.asked, must_import)
