"""The command line of one backend run alone: it starts its own ranks, or is one of torchrun's."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from parity.cli import Flat, OutputOptions, guarded, print_json
from parity.console import printable, say, short, table
from parity.errors import RunFailed, UsageError
from parity.launch.nodes import NodeOptions, Peers
from parity.launch.process import Job, die_with_parent, supervise
from parity.storage import CLAIM, new_run_folder, refuse_used
from parity.training.checkpoints import list_checkpoints, locate
from parity.training.plan import Plan, SavingOptions
from parity.training.planning import make_plan, same_plan
from parity.training.progress import EVENTS, ProgressDisplay
from parity.training.ranks import ranks_command, run_rank
from parity.workloads.options import Named, RecipeOptions, parse_with_workload


@dataclass(frozen=True)
class TrainOptions:
    """TrainOptions one workload on this backend alone."""

    workload: Named[str]
    recipe: Flat[RecipeOptions]
    saving: Flat[SavingOptions]
    nodes: Flat[NodeOptions]
    output: Flat[OutputOptions]


def main(package: str) -> None:
    """`package.train` holds the backend's `train(plan)`."""
    if sys.argv[1:2] == ["--plan"]:  # A rank that a launcher of ours started.
        die_with_parent(signal.SIGKILL)
        run_rank(Plan.loads(Path(sys.argv[2]).read_text()), f"{package}.train")
        return
    # A cluster may give every job RANK and MASTER_PORT. Only a launcher of ranks adds LOCAL_RANK.
    joins = os.environ.keys() >= {"RANK", "LOCAL_RANK", "MASTER_PORT"}

    def start(words: list[str]) -> int:
        return (_join if joins else _launch)(package, parse_with_workload(TrainOptions, words, f"python -m {package}"))

    sys.exit(guarded(start, sys.argv[1:], int(os.environ["RANK"]) if joins else None))


def _refuse_anothers(kept: Path | str | None, start: str | None) -> None:
    if kept and list_checkpoints(Path(kept)) and not (start and Path(start).parent.samefile(kept)):
        raise UsageError(f"{short(kept)} holds another run's checkpoints. Continue it with --resume, or name another.")


def _settle(package: str, args: TrainOptions, nodes: int) -> Plan:
    """The plan, with its folders claimed. A resumed run goes on in its own folder, unless --out names another."""
    out, saving = args.output.out, args.saving
    resumed = locate(saving.resume, "--resume") if saving.resume else None
    in_place = resumed if resumed and (not out or out.resolve() == resumed.resolve()) else None
    if not in_place:
        refuse_used(out)
    plan = make_plan(args.workload, args.recipe, saving, nodes)
    continued = in_place if in_place and (in_place / CLAIM).exists() and not (in_place / "work").exists() else None
    kept = Path("models", saving.save_prefix).absolute() if saving.save_prefix else None
    if not kept and plan.start and (continued or in_place == Path(plan.start).parent):
        kept = Path(plan.start).parent
    _refuse_anothers(kept, plan.start)
    out = continued or new_run_folder(out, package.removesuffix("_impl").rpartition(".")[2])
    return replace(plan, out=str(out), checkpoints=str(kept or out / "checkpoints"), export=True)


@contextmanager
def _locked(plan: Plan, leads: bool) -> Iterator[None]:
    """Hold the run folder and the checkpoints, so that no other run can resume beside this one, or prune them."""
    if not leads:
        yield
        return
    from filelock import FileLock, Timeout

    locks = {plan.out: Path(plan.out, ".lock")}
    if plan.checkpoints and not Path(plan.checkpoints).is_relative_to(plan.out):
        kept = Path(plan.checkpoints)
        kept.parent.mkdir(parents=True, exist_ok=True)
        locks[plan.checkpoints] = kept.with_name(f".{kept.name}.lock")
    with ExitStack() as stack:
        for folder, lock in locks.items():
            try:
                stack.enter_context(FileLock(lock).acquire(timeout=2))
            except Timeout:
                raise UsageError(f"{short(folder)} is in use by a run that is still going.") from None
        if len(locks) > 1:  # Another run may have saved and ended since this one was planned.
            _refuse_anothers(plan.checkpoints, plan.start)
        for name in ("result.json", EVENTS):
            Path(plan.out, name).unlink(missing_ok=True)
        plan.save()
        say(plan.headline)
        if plan.start:
            say(f"  start: {short(plan.start)}")
        yield


def _launch(package: str, args: TrainOptions) -> int:
    with Peers.meet(args.nodes, args.output.timeout) as peers:
        plan = same_plan(peers, lambda: _settle(package, args, peers.count), args.workload, args.recipe)
        with _locked(plan, peers.leads):
            peers.gather("ready", "")
            log = Path(plan.out, "train.log" if peers.leads else f"train-node{peers.rank}.log")
            with ProgressDisplay(plan, package, quiet=not peers.leads) as display:
                job = Job(ranks_command(package, plan, peers), log, display.update)
                supervise([job], args.output.timeout)
        failures = [failure for failure in peers.gather("failure", job.failure() or "") if failure]
    if failures:
        raise RunFailed(failures[0])
    _report(plan, args.output.json)
    return 0


def _join(package: str, args: TrainOptions) -> int:
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    if args.recipe.devices not in (None, devices):
        raise UsageError(f"--devices is {args.recipe.devices}, but torchrun started {devices} ranks on this machine.")
    if args.nodes != NodeOptions():
        raise UsageError("under torchrun, give --nnodes, --node-rank and --rdzv-endpoint to torchrun itself.")
    args = replace(args, recipe=replace(args.recipe, devices=devices))
    with Peers.under_torchrun(args.output.timeout) as peers:
        plan = same_plan(peers, lambda: _settle(package, args, nodes), args.workload, args.recipe)
        with _locked(plan, peers.leads), _shown(plan, package, peers.leads):
            run_rank(plan, f"{package}.train")
    if peers.leads:
        _report(plan, args.output.json)
    return 0


@contextmanager
def _shown(plan: Plan, label: str, leads: bool) -> Iterator[None]:
    """Show progress from inside a rank, and keep standard output for the result."""
    done, stdout = threading.Event(), sys.stdout

    def follow() -> None:
        with ProgressDisplay(plan, label, quiet=not leads) as display:
            while not done.is_set():
                display.update()
                time.sleep(0.2)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        sys.stdout = stdout
        done.set()
        thread.join()


def _report(plan: Plan, as_json: bool) -> None:
    result = json.loads(Path(plan.out, "result.json").read_text())
    result |= {"out": plan.out, "checkpoints": plan.checkpoints, "model_folder": str(Path(plan.out, "model"))}
    if as_json:
        print_json({"schema": 1, **result, "notices": plan.notices})
        return
    rows = [["updates", str(result["updates"])], *([name, f"{value:.6g}"] for name, value in result["metrics"].items())]
    print("\n".join(["", *table(rows), "", printable(f"  run folder: {short(plan.out)}")]))
