"""Checkpoint folders: writes one atomically, verifies and finds one, and refuses a run that would not continue it.

The format is safetensors and JSON, with no pickle, and is the same for every backend. Planning uses this file, so it
needs no torch. The tensors are the job of `state.py`.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args, get_type_hints

import xxhash
from safetensors import SafetensorError

from parity.console import short
from parity.errors import RunFailed, UsageError
from parity.storage import CLAIM, atomically, file_digest, remove
from parity.training.plan import SAVING
from parity.workloads.interface import Prepared, Recipe, Workload
from parity.workloads.options import RecipeOptions, flag
from parity.workloads.registry import load, name_of

VERSION = 2
STATE, WEIGHTS, OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
BUFFERS = "buffers.safetensors"
_FILES = {1: (WEIGHTS, OPTIMIZER), 2: (WEIGHTS, OPTIMIZER, BUFFERS)}
_FORMAT = "parity-checkpoint"
# A resumed run may change these options, which change no bit of the weights.
_FREE = {"max_steps", "num_workers", "eval_limit", "devices"}


class Damaged(UsageError):
    """A checkpoint is incomplete, or changed since it was written."""


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By update, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir())
    return dict(sorted((int(path.name[5:]), path) for path in found))


def _checksum(state: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(state, sort_keys=True).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(folder: Path, update: int, state: dict[str, Any], write_tensors: Callable[[Path], None], keep: int) -> None:
    """Add a checkpoint to `folder`, and only then delete all but the newest `keep`."""
    target = folder / f"step-{update:08d}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(".step-*.partial"):
            remove(abandoned)
        with atomically(target) as scratch:
            scratch.mkdir()
            write_tensors(scratch)
            files = {name: file_digest(scratch / name) for name in _FILES[VERSION]}
            state = json.loads(json.dumps({"format": _FORMAT, "version": VERSION, **state, "files": files}))
            (scratch / STATE).write_text(json.dumps(state | {"checksum": _checksum(state)}))
            for path in (*scratch.iterdir(), scratch):
                _sync(path)
        _sync(folder)
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"cannot save the checkpoint {target}: {error}. The earlier checkpoints are kept.") from None
    for old in [path for step, path in list_checkpoints(folder).items() if step <= update][:-keep]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
        remove(old.rename(old.with_name(f".{old.name}.partial")))


def read_state(folder: Path, verify: bool = True) -> dict[str, Any]:
    try:
        state = json.loads((folder / STATE).read_text())
        if state["format"] != _FORMAT:
            raise Damaged(f"{folder} is not a Parity checkpoint")
        if state["version"] > VERSION:
            raise UsageError(
                f"{folder} has checkpoint format {state['version']}, which is newer than {VERSION}. Upgrade Parity."
            )
        if state.pop("checksum") != _checksum(state):
            raise Damaged(f"{folder} is damaged: {STATE} does not match its checksum")
        for name in _FILES[state["version"]] if verify else ():
            if file_digest(folder / name) != state["files"][name]:
                raise Damaged(f"{folder} is damaged: {name} does not match its checksum")
    except UsageError:
        raise
    except OSError as error:
        raise Damaged(f"{folder} is damaged: {Path(error.filename).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged: {STATE} cannot be read") from None
    return state


@dataclass(frozen=True)
class Resumed:
    folder: Path | None
    """None for a run that ended before its first checkpoint, and starts again."""
    recipe: dict[str, Any]
    saving: dict[str, Any]
    update: int = 0
    data_digest: str = ""
    code: str = ""


def locate(path: Path, option: str) -> Path:
    for candidate in (path.expanduser(), "models" / path):
        if candidate.exists():
            return candidate.absolute()
    raise UsageError(f"{option} {path} does not exist, here or under models/.")


def newest(path: Path, option: str = "--resume") -> tuple[Resumed | None, list[str]]:
    """The newest whole checkpoint of a run folder, and a notice for each damaged one that was passed over."""
    folder = locate(path, option)
    if folder.is_file():
        raise UsageError(f"{option} takes a run folder, and {path} is a file. For a .pt file, use --load-checkpoint.")
    try:
        plan = json.loads((folder / "plan.json").read_text())
    except (OSError, ValueError):
        plan = {}
    places = [folder, folder / "checkpoints", folder / "work/lightning/checkpoints"]
    if plan.get("checkpoints") and not Path(plan["checkpoints"]).is_relative_to(plan["out"]):
        places.append(Path(plan["checkpoints"]))
    found = next(filter(None, map(list_checkpoints, places)), {})
    damage = []
    for candidate in [folder] if (folder / STATE).exists() else reversed(found.values()):
        try:
            state = read_state(candidate)
        except Damaged as error:
            damage.append(str(error))
            continue
        notices = [f"{problem}; using {short(candidate)} instead." for problem in damage]
        update, code = state["position"]["update"], state.get("code", "")
        return Resumed(candidate, state["recipe"], state["saving"], update, state["data"], code), notices
    if damage:
        raise UsageError(f"{path} has no whole checkpoint: {'; '.join(damage)}.")
    if plan.get("start"):
        raise UsageError(f"{path} has no checkpoint of its own yet. Start it again from {plan['start']}.")
    # A run that was killed early has a plan, or only its claim and lock.
    if option == "--resume" and (folder / CLAIM).exists() and (plan or not any(folder.glob("[!.]*"))):
        again = Resumed(None, plan["recipe"], {name: plan[name] for name in SAVING}) if plan else None
        return again, [f"{path} has no checkpoint yet: starting from the beginning."]
    hint = " For a .pt file, give --load-checkpoint its path." if any(folder.glob("*.pt")) else ""
    raise UsageError(f"{option} {path} holds no checkpoint.{hint}")


def inherit(reference: str, options: RecipeOptions, stored: dict[str, Any]) -> RecipeOptions:
    """`options`, with those that the user left out taken from the run being resumed. It then runs to its end."""
    if stored["workload"] != name_of(reference):
        raise UsageError(f"--resume: the run's workload is {stored['workload']}, not {name_of(reference)}.")
    kind = load(reference)
    preset = kind.presets.get(stored["preset"], {})
    own = {each.name for each in fields(kind) if each.name in preset or stored.get(each.name) != each.default}
    names = ({each.name for each in fields(options)} | own) - options.named().keys() - {"max_steps"}
    return options.with_values(**{name: stored[name] for name in names if stored.get(name) is not None})


def check_recipe(kind: type[Workload], recipe: Recipe, resumed: Resumed) -> None:
    switches = {name: False for name, value in recipe.own.items() if isinstance(value, bool)}
    then, conflicts = switches | resumed.recipe, []  # One that a checkpoint does not know was off.
    # Examples are compared by content, so files may move.
    paths = {name for name, hint in get_type_hints(kind).items() if Path in (hint, *get_args(hint))}
    free = _FREE.union(kind._free, paths)
    for name, now in recipe.values().items():
        more_epochs = name == "epochs" and not recipe.decay and now > then[name]
        if name in then and name not in free and not more_epochs and now != then[name]:
            label = "the number of ranks (--devices, --nnodes)" if name == "ranks" else flag(name)
            conflicts.append(f"{label} was {then[name]} and is now {now}")
    if recipe.max_steps and recipe.max_steps < resumed.update:
        conflicts.append(f"--max-steps is {recipe.max_steps}, and the run is already at update {resumed.update}")
    if conflicts:
        raise UsageError(
            f"--resume cannot continue exactly: {'; '.join(conflicts)}. To go on regardless, use --load-checkpoint."
        )


def check_data(prepared: Prepared, resumed: Resumed) -> list[str]:
    """Returns notices."""
    if prepared.digest != resumed.data_digest:
        raise UsageError(
            f"--resume cannot continue exactly: the data set ({prepared.source}) does not give the examples that the "
            "run trained on. To go on regardless, use --load-checkpoint."
        )
    return ["The workload's file has changed since the checkpoint was saved."] if prepared.code != resumed.code else []
