"""How a script sets itself up: seeds, starting weights, DDP and the compiler."""

from __future__ import annotations

import itertools
import random
from threading import get_ident
from typing import Any

import torch

from .. import context
from ..guard import Arguments, Guard, Hook
from ..imports import when_imported
from ..observe.randomness import torch_states
from ..recorder import Recorder
from ..torch_guard import TorchGuard

_RANDOM_INITIALISERS = ("trunc_normal_", "orthogonal_", "sparse_")
"""Those of torch.nn.init that do more than call one of the tensor's own methods."""


def _watch_draws(guard: Guard, recorder: Recorder) -> None:
    """For replay, which may excuse a starting value only if a global random stream gave it."""
    draws = recorder.registry.draws
    mark = torch_states()

    def moved() -> bool:
        nonlocal mark
        before, mark = mark, torch_states()
        # A GPU's stream shows only once it is started, which a draw may have done. Its state ends in a count of draws.
        started = any(len(state) == 16 and state[8:].any() for state in mark[len(before) :])
        return started or not all(map(torch.equal, before, mark))

    def filled(*args: Any, **kwargs: Any) -> Hook:
        if kwargs.get("generator") is None and not recorder.threads.calls:
            draws.add((yield))
            moved()

    def built(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        moved()

    def registered(module: Any, name: str, tensor: Any = None, *args: Any, **kwargs: Any) -> Hook:
        """As in nn.Parameter(torch.randn(...) * 0.02): the stream has moved for no other reason that is known."""
        if moved() and torch.is_tensor(tensor):
            draws.add(tensor)
        yield

    for name in ("normal_", "uniform_"):
        guard.wrap(torch.Tensor, name, filled)
    for name in _RANDOM_INITIALISERS:
        guard.wrap(torch.nn.init, name, filled)
    guard.wrap(torch.nn.Module, "__init__", built)
    guard.wrap(torch.nn.Module, "register_parameter", registered)
    guard.wrap(torch.nn.Module, "register_buffer", registered)


def _watch_exchanges(guard: Guard, recorder: Recorder) -> None:
    """Ranks that hand each other activations hold parts of one model, and may rightly take the same examples."""

    def sent(*args: Any, **kwargs: Any) -> Hook:
        if not recorder.session.start:
            recorder.session.setup["model parallel"] = True
        yield from ()

    def gathered(*args: Any, **kwargs: Any) -> Hook:
        """FSDP and SyncBatchNorm gather inside a model too, but not from the script's own code."""
        if not recorder.session.start and get_ident() in recorder.threads.calls:
            caller = next(frame for frame in context.frames() if not context.is_ours(frame))
            if context.is_the_users(caller) or caller.f_globals["__name__"] == "torch.distributed.nn.functional":
                yield from sent()

    for name in ("send", "recv", "batch_isend_irecv", "all_to_all", "all_to_all_single"):
        guard.wrap(torch.distributed, name, sent)
    for name in ("all_gather", "all_gather_into_tensor", "all_reduce"):
        guard.wrap(torch.distributed, name, gathered)


def _let_deepspeed_widen(guard: TorchGuard) -> None:
    """It refuses float64 by name, though its code can work in it."""

    def supported(*args: Any, **kwargs: Any) -> Hook:
        (yield).append(torch.float64)

    def chosen(init: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        init.dtype = torch.float32 if init.dtype is torch.float64 else init.dtype  # Widened again wherever it is used.

    for kind in ("cpu", "cuda"):
        name = f"{kind.upper()}_Accelerator.supported_dtypes"
        guard.wrap_when_imported(f"deepspeed.accelerator.{kind}_accelerator", name, supported)
    name = "InsertPostInitMethodToModuleSubClasses._set_dtype"
    guard.wrap_when_imported("deepspeed.runtime.zero.partition_parameters", name, chosen)


def watch_setup(guard: TorchGuard, recorder: Recorder) -> None:
    order = itertools.count()

    def seeded(seed: Any) -> Hook:
        yield
        recorder.window.seeds = [*recorder.window.seeds[-3:], {"seed": int(seed), "where": context.where()}]
        recorder.operations.seeded(int(seed))

    def state_loaded(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        result = yield
        recorder.loads.note(module, args[0] if args else kwargs.get("state_dict"), result)
        missing = set(getattr(result, "missing_keys", ()))
        recorder.registry.loaded.update({id(p): p for name, p in module.named_parameters() if name not in missing})

    def ddp_built(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        # These decide the order in which gradients are summed, and so their last bits.
        recorder.session.setup["DDP"] = f"{getattr(module, 'bucket_bytes_cap', 0) >> 20} MB buckets"
        if getattr(module, "find_unused_parameters", False):
            recorder.session.setup["DDP"] += ", find_unused_parameters"
        if not getattr(module, "broadcast_buffers", True) and not recorder.like_format_1:
            recorder.session.setup["DDP"] += ", own buffers"

    def flattened(handle: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        handle._parity_order = next(order)
        recorder.registry.handles.add(handle)

    def checkpointed(inputs: Any) -> Hook:
        """Reentrant checkpointing gives a block no gradients if none of its inputs needs one."""
        call = recorder.threads.calls.get(get_ident())
        if call and call.grad and not any(torch.is_tensor(each) and each.requires_grad for each in inputs):
            recorder.window.detail.setdefault("starved", context.where() or "")
        yield

    def compiled(*args: Any, **kwargs: Any) -> Hook:
        if kwargs.get("backend", "inductor") == "inductor" and not kwargs.get("disable"):
            recorder.inductor = context.where() or ""
        if args and callable(args[0]) and not isinstance(args[0], torch.nn.Module) and not recorder.config.measures:
            recorder.compiled.append(getattr(args[0], "__name__", "?"))
        yield

    def kept_on(mode: bool, **kwargs: Any) -> Hook:
        """Lightning's Trainer(deterministic=False) turns it off. Inside training, that is for one operator's sake."""
        yield None if mode else Arguments((True,), {"warn_only": bool(recorder.registry.entries)})

    if recorder.config.deterministic:
        torch.use_deterministic_algorithms(True)
        guard.wrap(torch, "use_deterministic_algorithms", kept_on)
    if (seed := recorder.config.seed) is not None:
        random.seed(seed)
        torch.manual_seed(seed)
        when_imported("numpy.random", lambda module: module.seed(seed))
    guard.wrap(torch, "manual_seed", seeded, torch.random)
    guard.wrap(torch.nn.Module, "load_state_dict", state_loaded)
    guard.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", ddp_built)
    guard.wrap(torch, "compile", compiled)
    guard.wrap_when_imported("torch.utils.checkpoint", "check_backward_validity", checkpointed)
    for name in ("_flat_param", "flat_param"):  # The second is its name in older releases of torch.
        guard.wrap_when_imported(f"torch.distributed.fsdp.{name}", "FlatParamHandle.shard", flattened)
    _watch_exchanges(guard, recorder)
    if recorder.widening:
        _let_deepspeed_widen(guard)
    if recorder.config.for_replay:
        _watch_draws(guard, recorder)
