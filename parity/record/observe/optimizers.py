"""Whatever makes an update: optimizers with their schedules and state, or a script that steps by hand."""

from __future__ import annotations

import inspect
import weakref
from collections import deque
from typing import Any

import torch

from ...trace.format import BY_HAND, Record, Summary, spans
from ..digest.fields import leaves, readable
from ..digest.shards import is_distributed, local
from ..digest.summaries import probe, summarise
from ..digest.tensors import Later, now
from ..digest.transfers import later, number_later
from .entries import Entry
from .registry import TensorRegistry, describe_stage

_MAX_FINAL_STATES = 16
_SCHEDULE_STATE = ("last_epoch", "verbose", "best", "mode_worse", "num_bad_epochs", "cooldown_counter", "T_cur")


def _setting(value: Any) -> Any:
    """A number in a tensor is left for `_arrived`."""
    if isinstance(value, torch.Tensor):
        return number_later(value) if value.numel() == 1 else "a tensor"
    if isinstance(value, (list, tuple)):
        return [_setting(item) for item in value[:8]]
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str(value)[:40]
    return value if value is None or isinstance(value, (bool, int)) else type(value).__name__


def _arrived(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrived(item) for key, item in value.items()}
    return list(map(_arrived, value)) if isinstance(value, list) else value() if callable(value) else value


def _numbers_read_by(function: Any) -> Record:
    """No strings: a script's variable may hold anything."""
    try:
        read = inspect.getclosurevars(getattr(function, "func", function))
    except (TypeError, ValueError):  # A callable object, or a variable that has no value yet.
        return {}
    return {
        name: value for name, value in {**read.globals, **read.nonlocals}.items() if isinstance(value, (int, float))
    }


def _schedule_settings(schedule: Any) -> Record:
    """With those of its function. transformers keeps its warm-up in a partial one, and scripts in a closure."""
    given = dict(vars(schedule))
    for function in given.get("lr_lambdas", ())[:1]:
        given.update(_numbers_read_by(function), **getattr(function, "keywords", {}))
    simple = (name for name, value in given.items() if isinstance(value, (bool, int, float, str)))
    return {name: _setting(given[name]) for name in simple if name[0] != "_" and name not in _SCHEDULE_STATE}


def _unwrapped(optimizer: Any) -> Any:
    """What lies inside a framework's wrappers."""
    while isinstance(inner := getattr(optimizer, "__dict__", {}).get("optimizer"), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


class Stepper:
    """Whatever makes an update: an optimizer, several together, or the script by hand."""

    kind = ""

    def __init__(self, registry: TensorRegistry, number: int, where: str | None) -> None:
        self.registry, self.number, self.where = registry, number, where
        self.schedules: list[tuple[Any, Record]] = []
        self.emptied = False
        """Whether a backward pass has begun, since its last step, while it held no gradients."""
        self.last_read = 0
        """The last of its updates at which weights and gradients were read."""
        self._written: Record = {}
        self._members: tuple[Any, list[list[Entry]]] = None, []

    def begin_afresh(self) -> None:
        self._written = {}

    def groups(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def algorithm(self) -> tuple[str, dict[str, Any]]:
        """Its class, and any settings that its groups leave out."""
        return self.kind, {}

    def members(self) -> list[list[Entry]]:
        """Worked out again only when other tensors are trained."""
        trained = [[p for p in group["params"] if p.requires_grad] for group in self.groups()]
        known = [list(map(id, group)) for group in trained], len(self.registry.entries), len(self.registry.retired)
        if known != self._members[0] or self.registry.handles or self.registry.partitions:
            self._members = (
                known,
                [[entry for p in group for entry in self.registry.parameters(p)] for group in trained],
            )
        return self._members[1]

    def entries(self) -> list[Entry]:
        return [entry for group in self.members() for entry in group]

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.groups() for parameter in group["params"]]

    def gradient_probe(self) -> Later[str | None]:
        return probe([grad for p in self.parameters() if p.requires_grad and (grad := p.grad) is not None])

    def holds_gradients(self) -> Later[bool]:
        gradients = [local(p.grad) for p in self.parameters() if p.is_leaf and p.grad is not None]
        if any(each.is_sparse for each in gradients) or any(each.any() for each in gradients if each.is_cpu):
            return now(True)
        answers = [later(each.any(), bool) for each in gradients if not each.is_cpu]
        return lambda: any(answer() for answer in answers)

    def describe(self, optimizers: int) -> Later[Record]:
        """The learning rates, and whatever else has changed since its last update."""
        (kind, defaults), skipped = self.algorithm(), ("params", "param_names", "lr", "initial_lr")
        groups = [{**defaults, **group} for group in self.groups()]
        settings = [{str(k): _setting(v) for k, v in group.items() if k not in skipped} for group in groups]
        members = [spans(sorted(entry.number for entry in group)) for group in self.members()]
        record = {"number": self.number, "lr": [_setting(group.get("lr")) for group in groups]}
        live = [(schedule(), facts) for schedule, facts in self.schedules if schedule() is not None]
        if live:
            record["schedule_steps"] = _setting(getattr(live[-1][0], "last_epoch", None))
        schedule = live[-1][1] if live else None

        def news() -> Record:
            facts: Record = {"class": kind, "where": self.where, "of": optimizers, "settings": _arrived(settings)}
            facts.update(members=members, schedule=schedule)
            written, self._written = self._written, facts
            return {**_arrived(record), **{key: each for key, each in facts.items() if written.get(key, ()) != each}}

        return news


class WatchedOptimizer(Stepper):
    def __init__(
        self, registry: TensorRegistry, number: int, optimizer: Any, where: str | None, sees_through: bool
    ) -> None:
        super().__init__(registry, number, where)
        self.optimizer, self.kind, self._sees_through = weakref.ref(optimizer), type(optimizer).__name__, sees_through
        self.state_due = True
        """Before the first step, and after each save or load."""
        self.final_state: Record | None = None
        self._state: Any = None
        self.all_groups: list[dict[str, Any]] | None = None
        """Set while a wrapper shows the optimizer one group at a time, and steps on each."""

    def groups(self) -> list[dict[str, Any]]:
        return self.all_groups or self._shown()

    def _shown(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer(), "param_groups", [])

    def _is_shown(self, group: dict[str, Any]) -> bool:
        return not self.all_groups or id(group["params"][0]) in {
            id(p) for each in self._shown() for p in each["params"]
        }

    def in_this_step(self) -> list[Entry]:
        return [
            entry for group, entries in zip(self.groups(), self.members()) if self._is_shown(group) for entry in entries
        ]

    @property
    def has_more_steps(self) -> bool:
        return bool(self.all_groups) and not self._is_shown(self.groups()[-1])

    def _worker(self) -> Any:
        """ZeroRedundancyOptimizer leaves the work, and this rank's share of the state, to another optimizer."""
        optimizer = self.optimizer()
        shares = self._sees_through and hasattr(optimizer, "consolidate_state_dict")
        return getattr(optimizer, "optim", optimizer) if shares else optimizer

    def algorithm(self) -> tuple[str, dict[str, Any]]:
        worker = self._worker()
        return (self.kind, {}) if worker is self.optimizer() else (type(worker).__name__, worker.defaults)

    def stepped(self) -> None:
        # Held here, since the optimizer itself is gone by the time that `retire` is called.
        self._state = getattr(self._worker(), "state", {})

    def _read_state(self, state: Any) -> Later[Record]:
        slots: dict[str, dict[Entry, torch.Tensor]] = {}
        counts: dict[str, dict[Entry, Later[Any]]] = {}
        for parameter, own in list(state.items()):
            if not torch.is_tensor(parameter) or self.registry.is_new(parameter) or not isinstance(own, dict):
                continue
            for name, value in own.items():
                # A count is a number in some versions of torch, and a tensor in others.
                if isinstance(value, (int, float)) or (torch.is_tensor(value) and value.dim() == 0):
                    slots.setdefault(str(name), {})
                    counts.setdefault(str(name), {})[self.registry.parameter(parameter)] = number_later(value)
                elif type(value) is torch.Tensor or is_distributed(value):
                    slots.setdefault(str(name), {})[self.registry.parameter(parameter)] = value
        reads = {name: self.registry.summarise(tensors) for name, tensors in slots.items()}

        def slot(name: str) -> Record:
            numbers = counts.get(name, {}).items()
            tensors = {e: torch.tensor(float(count()), dtype=torch.float64, device="cpu") for e, count in numbers}
            return describe_stage(reads[name]() | self.registry.summarise(tensors)())

        return lambda: {"number": self.number, "slots": {name: slot(name) for name in reads}}

    def slots(self) -> list[tuple[str, torch.Tensor]]:
        states = getattr(self._worker(), "state", {}).values()
        return [(str(name), value) for own in states for name, value in leaves(own)]

    def state_if_due(self) -> Later[Record | None]:
        due, self.state_due = self.state_due, False
        return self._read_state(getattr(self._worker(), "state", {})) if due else now(None)

    def retire(self) -> None:
        """Read the state for the last time."""
        if self._state is not None:
            self.final_state = self._read_state(getattr(self._worker(), "state", self._state))()
            self._state = None


class Together(Stepper):
    """Optimizers that all step inside one backward pass."""

    def __init__(self, parts: list[WatchedOptimizer]) -> None:
        super().__init__(parts[0].registry, parts[0].number, parts[0].where)
        self.parts, self.kind, self.schedules = parts, parts[0].kind, parts[0].schedules

    def groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.groups()]


class Optimizers:
    def __init__(self, registry: TensorRegistry, sees_through: bool) -> None:
        self._registry, self._sees_through = registry, sees_through
        self._watched: dict[int, WatchedOptimizer] = {}
        self._count = 0
        self._latest: deque[WatchedOptimizer] = deque(maxlen=_MAX_FINAL_STATES)
        self._together: Together | None = None

    def watch(self, optimizer: Any, where: str | None = None) -> WatchedOptimizer:
        watched = self._watched.get(id(optimizer))
        if watched is None or watched.optimizer() is not optimizer:
            watched = WatchedOptimizer(self._registry, self._count, optimizer, where, self._sees_through)
            self._watched[id(optimizer)] = watched
            self._count += 1
            self._latest.append(watched)
        return watched

    def number(self, optimizer: Any) -> int | None:
        watched = self._watched.get(id(_unwrapped(optimizer)))
        return watched.number if watched and isinstance(optimizer, torch.optim.Optimizer) else None

    def scheduled(self, schedule: Any, where: str | None) -> None:
        optimizer = _unwrapped(schedule.optimizer)
        facts = {"class": type(schedule).__name__, "where": where, "detail": _schedule_settings(schedule)}
        self.watch(optimizer).schedules.append((weakref.ref(schedule), facts))

    def live(self) -> list[WatchedOptimizer]:
        self._watched = {key: watched for key, watched in self._watched.items() if watched.optimizer() is not None}
        return list(self._watched.values())

    def entries(self) -> list[Entry]:
        """Every tensor that any of them trains."""
        return list({entry: None for watched in self.live() for entry in watched.entries()})

    def state_is_due(self) -> None:
        for watched in self.live():
            watched.state_due = True

    def together(self, parts: list[WatchedOptimizer]) -> Together:
        parts = sorted(set(parts), key=lambda part: part.number)
        if self._together is None or self._together.parts != parts:
            self._together = Together(parts)
        return self._together

    def final_states(self) -> list[Record]:
        for watched in self._latest:
            watched.retire()
        return [watched.final_state for watched in self._latest if watched.final_state]


def nodes_of_graph(loss: Any) -> list[Any]:
    nodes = [tensor.grad_fn for _, tensor in leaves(loss) if tensor.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def leaves_of_graph(loss: Any) -> list[torch.Tensor]:
    """The tensors that a backward pass will leave gradients in."""
    return [node.variable for node in reversed(nodes_of_graph(loss)) if hasattr(node, "variable")]


class ByHand(Stepper):
    """A script with no optimizer. Its update is over when the weights are next seen to have changed."""

    kind = BY_HAND

    def __init__(self, registry: TensorRegistry) -> None:
        super().__init__(registry, number=-1, where=None)
        self.gradients: dict[Entry, Summary] = {}
        self._trained: dict[Entry, None] = {}
        self._before: dict[Entry, int] = {}
        """The digest of each tensor that has had a gradient since the last update."""

    def groups(self) -> list[dict[str, Any]]:
        return [{"params": [entry.tensor for entry in self._trained], "lr": None}]

    def members(self) -> list[list[Entry]]:
        return [list(self._trained)]

    def begin(self, entries: list[Entry]) -> None:
        self._trained.update(dict.fromkeys(entries))
        new = self.registry.read(entry for entry in entries if entry not in self._before)
        self._before.update({entry: summary[0] for entry, summary in new.items()})

    def take_gradients(self, entries: list[Entry], returned: list[Any] | None) -> None:
        """Read at once, since the script clears them as it steps."""
        if returned is None:
            self.gradients.update(self.registry.read(entries, gradients=True))
            return
        found = readable((entry, value) for entry, value in zip(entries, returned) if value is not None)
        self.gradients.update(zip((entry for entry, _ in found), summarise([value for _, value in found])))

    def has_stepped(self) -> bool:
        found = self.registry.read(self._before)
        return any(found[entry][0] != digest for entry, digest in self._before.items() if entry in found)

    def close(self) -> dict[Entry, Summary]:
        gradients, self.gradients, self._before = self.gradients, {}, {}
        return gradients
