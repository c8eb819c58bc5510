"""Real training processes without the cost of their imports: each rank is forked from a server that has made them.

Tests of the launcher itself use `cli`, in conftest.py, which starts everything afresh.
"""

import atexit
import multiprocessing
import os
import runpy
import socket
import sys
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from parity.record.config import RecordConfig
from parity.trace.manifest import take_metrics, write_manifest
from parity.trace.reader import Trace
from parity.trace.schema import Manifest
from parity.verify import runner

_GLOBALS = []
# A real GPU's driver does not survive a fork.
_CONTEXT = multiprocessing.get_context("spawn" if "PARITY_TEST_DEVICE" in os.environ else "forkserver")
multiprocessing.set_forkserver_preload(
    [
        "torch._dynamo",
        "accelerate",
        "datasets",
        "lightning",
        "torchmetrics.classification",
        "transformers.models.bert.modeling_bert",
        "transformers.models.t5.modeling_t5",
        "transformers.models.auto.modeling_auto",
        "transformers.optimization",
    ]
)


def _rank(words, env, work, config):
    os.environ.update(env)
    os.chdir(work)
    multiprocessing.set_start_method("fork", force=True)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    import torch
    from huggingface_hub import constants

    # The server read this as it started, for whichever test came first.
    constants.HF_HUB_OFFLINE = env["HF_HUB_OFFLINE"] == "1"
    torch.set_num_threads(1)
    torch.default_generator.seed()  # As in a new process.
    if config:
        from parity.record import hooks

        hooks.install(config)
    sys.argv = words
    try:
        if words[0].endswith(".py"):
            sys.path.insert(0, os.path.dirname(words[0]))
            _GLOBALS.append(runpy.run_path(words[0], run_name="__main__"))  # Until exit, as a real script's.
        else:
            runpy.run_module(words[0], run_name="__main__")
    except Exception as error:
        sys.last_value = error
        raise
    finally:
        atexit._run_exitfuncs()


def start(words, work, ranks=None, config=None, env=None):
    """Start a script or module: by itself, or as `ranks` processes with the environment that torchrun gives."""
    work.mkdir(parents=True, exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    group |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    hub, processes = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}, []
    for rank in range(ranks or 1):
        own = (group | {"RANK": rank, "LOCAL_RANK": rank} if ranks else {}) | (env or {})
        own = {name: str(value) for name, value in (hub | own).items()}
        processes.append(_CONTEXT.Process(target=_rank, args=(list(map(str, words)), own, work, config)))
        processes[-1].start()
    return processes


def finish(processes, patience=240):
    """Whether all exited cleanly. None is left running."""
    running = list(processes)
    while running and wait([process.sentinel for process in running], patience):
        running = [process for process in running if process.is_alive()]
        if any(process.exitcode for process in processes):
            break
    for process in processes:
        process.kill()
        process.join()
    return all(process.exitcode == 0 for process in processes)


def record(words, folder, ranks=None, label=None, env=None, config=None, **changes):
    trace, work = folder / "trace", folder / "work"
    trace.mkdir(parents=True)
    config = replace(config or RecordConfig(), trace=str(trace), pulse=str(work), **changes)
    processes = start(words, work, ranks, config, {"PARITY_METRICS": work / "reported", **(env or {})})
    finished, log = finish(processes), (work / "log").read_text()[-1500:]
    assert finished or config.widen or (config.values and config.values.widen), f"{processes}\n{log}"
    reported = take_metrics(work / "reported", trace)[0]
    label = label or Path(words[0]).name
    manifest = Manifest(label, list(map(str, words)), "finished", list(range(ranks or 1)), reported)
    manifest.max_steps, manifest.finish, manifest.inference = config.max_steps, config.finish, config.inference
    manifest.every = config.every
    if not finished:
        manifest.status, manifest.failure = "failed", f"crashed: {log}"
    write_manifest(trace, manifest)
    return Trace.open(trace)


def backend(package, plan, out, **changes):
    """The words that run one rank of a backend."""
    plan = replace(plan, out=str(out), checkpoints=str(out / "checkpoints"), **changes)
    return [package, "--plan", plan.save()]


class Runner:
    """Stands in for the launcher's runner, for sides whose `words` are a script and its arguments."""

    def __init__(self, out, rules, ranks=None):
        self.out, self.rules, self.ranks, self.runs = out, rules, ranks, 0
        self.commands = []
        self.config = replace(rules.config, layers_at=1)
        self.peers = type("Alone", (), {"count": 1})

    under, rerun = runner.Runner.under, runner.Runner.rerun

    def plan(self, starts):
        """No start is announced here."""

    def treat_alike(self, side, original):
        """No start has a view of its own here."""

    def let_read(self, side, earlier):
        """Every start may read any file here."""

    def keep_files(self, name):
        """And none is thrown away."""

    def record(self, name, side, config=None, against=None, purpose="", throwaway=False, planned=True):
        from parity.verify.runner import Recorded

        self.runs += 1
        ranks = self.ranks[side.label] if isinstance(self.ranks, dict) else self.ranks
        return Recorded(
            name,
            record(side.words, self.out / name, ranks, side.label, config=config or self.rules.sparse(self.config)),
            side,
        )


def diff(a, b, out, rules, ranks=None, resumed=False, behind=False):
    """With a pair for `ranks`, the sides have their own numbers, and are called A and B."""
    from parity.launch.sides import Side
    from parity.verify.reference import reference
    from parity.verify.resuming import diff_resharded, diff_resumed
    from parity.verify.scripts import diff_sides

    out.mkdir(exist_ok=True)
    first, second = (Side(Path(words[0]).name, words, None) for words in (a, b))
    if isinstance(ranks, tuple):
        first, second, ranks = Side("A", a, None), Side("B", b, None), dict(zip("AB", ranks, strict=True))
    if resumed:
        return (diff_resharded if rules.replay.equivalent else diff_resumed)(first, second, Runner(out, rules, ranks))
    if behind:
        return diff_sides(first, second, Runner(out, rules, ranks), same_script=a == b)
    with reference(Runner(out, rules, ranks), "a", first) as recorded:
        return recorded.against("b", second, same_script=a == b).result()
