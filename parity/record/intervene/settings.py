"""Gives an optimizer another run's rates or settings, for one step."""

from __future__ import annotations

from typing import Any, Callable

from ...trace.format import Record, unspan
from ..observe.census import Census


def give(optimizer: Any, given: list[Any], census: Census) -> Callable[[], None]:
    """Returns what puts its own back. A group is split where the other run treats its tensors differently."""
    values_of = {number: place for place, (numbers, _) in enumerate(given) for number in unspan(numbers)}
    own, groups = optimizer.param_groups, []
    replaced: list[tuple[Record, Record]] = []
    for group in own:
        parts: dict[int | None, list[Any]] = {}
        for tensor in group["params"]:
            parts.setdefault(values_of.get(census.parameters(tensor)[0].number), []).append(tensor)
        for place, tensors in parts.items():
            values = {} if place is None else given[place][1]
            groups.append(group if len(parts) == 1 else {**group, "params": tensors})
            replaced.append((groups[-1], {name: group[name] for name in values if name in group}))
            groups[-1].update({name: value for name, value in values.items() if name in group})
    optimizer.param_groups = groups

    def restore() -> None:
        optimizer.param_groups = own
        for group, values in replaced:
            group.update(values)

    return restore
