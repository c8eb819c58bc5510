"""Finds out what a plan must know of a workload. A user's is tried in a process of its own, before any rank starts."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from parity.errors import UsageError
from parity.workloads.recipe import Prepared, Recipe
from parity.workloads.registry import anchored
from parity.workloads.settling import instantiate


def survey(reference: str, recipe: Recipe, named: list[str]) -> Prepared:
    """`named` has the options that the user gave, which the workload must not ignore."""
    if known := instantiate(reference, recipe)._survey():
        return known
    # If this launcher is itself being recorded, the trial must not pass for training.
    env = {name: value for name, value in os.environ.items() if name not in ("PARITY_RECORD", "RANK", "WORLD_SIZE")}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trial.json")
        file.write_text(json.dumps({"reference": anchored(reference), "recipe": recipe.values(), "named": named}))
        words = [sys.executable, "-Pm", "parity.training.trial_run", str(file)]
        status = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, stdout=2).returncode
        answer = json.loads(file.read_text())
    if "prepared" not in answer:
        raise UsageError(
            answer.get("error") or f"{reference} ended its process on a trial batch, with status {status}."
        )
    return Prepared(**answer["prepared"])
