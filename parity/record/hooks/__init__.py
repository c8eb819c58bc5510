"""Attaches the recorder to torch. Hooks call through unchanged, and the recorder's faults never reach the script."""

from __future__ import annotations

from ..config import RecordConfig
from ..guard import Guard
from ..intervention import Perturbing
from ..recorder import Recorder
from ..session import Lifetime
from .backward import BackwardHooks
from .checkpoints import watch_restoring, watch_saving
from .forward import EveryOperation, ForwardHooks
from .loading import watch_loaders
from .not_finite import NotFinite
from .setup import watch_setup
from .steps import StepHooks, watch_events
from .values import ValueHooks


def install(config: RecordConfig) -> Guard:
    recorder = Recorder(config)
    guard = Lifetime(recorder).guard
    # Inside the recorder's own hook, which may give a model other arguments, or end the script after a call.
    values = config.values and ValueHooks(recorder, config.values)
    if config.not_finite:
        NotFinite(recorder, config.not_finite).__enter__()
    for attach in (
        ForwardHooks,
        BackwardHooks,
        StepHooks,
        watch_events,
        watch_loaders,
        watch_saving,
        watch_restoring,
        watch_setup,
    ):
        attach(guard, recorder)
    if config.tape or config.measures:
        from .taped import intervene

        intervene(guard, recorder)
    if config.perturb_start is not None:
        recorder.intervention = Perturbing(recorder)
    if recorder.widening:
        recorder.widening.until_exit()
    if config.operations:
        EveryOperation(recorder).until_exit()
    if values:
        values.enter_modes()
    return guard
