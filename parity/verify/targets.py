"""What `check`, `upgrade` and `bisect` run: a workload on both backends, or a user's command."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.errors import UsageError
from parity.launch.process import Command
from parity.launch.sides import Side, command_side
from parity.launch.staging import search_path
from parity.packages.environments import Environment, interpreter_of
from parity.report.result import WorkloadFacts
from parity.workload_command import BACKENDS, CHOICES, RecipeOptions, Training, flag, standalone_side


@dataclass
class Target:
    workload: str | None = None
    recipe: RecipeOptions = field(default_factory=RecipeOptions)
    command: Command | None = None
    training: Training | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if (self.workload is None) == (self.command is None):
            raise UsageError(f"give one target: a workload ({CHOICES}), or -- and then your own command.")
        if self.command and (unused := [flag(name) for name in self.recipe.named() if name != "max_steps"]):
            raise UsageError(f"{', '.join(unused)} is for a workload. Give your command its own options, after --.")

    def prepare(self) -> None:
        """Fetch a workload's data. These verbs gate CI, so they never fall back to another preset."""
        if self.workload:
            self.training = Training.prepare(self.workload, self.recipe, fall_back=False)

    @property
    def facts(self) -> WorkloadFacts | None:
        return self.training.facts if self.training else None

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
        assert self.workload and self.training
        sides = {name: standalone_side(name, self.workload, self.recipe) for name in BACKENDS}
        return {name: _within(side, environment, f"{name} ({tag})") for name, side in sides.items()}


def _within(side: Side, environment: Environment, label: str, must_import: bool = False) -> Side:
    def command(work: Path) -> Command:
        plain = side.command(work)
        if environment.folder is None:
            return plain
        path = search_path(environment.folder, then=(os.environ | plain.env).get("PYTHONPATH"))
        return replace(plain, env=plain.env | {"PYTHONPATH": path, "PARITY_ENVIRONMENT": environment.folder.name})

    return replace(side, label=label, command=command, expects=environment.asked, must_import=must_import)
