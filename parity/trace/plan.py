"""The replay plan: what the comparison tells each rank of a run that follows a tape.

It is staged with the recorder, so it runs on Python 3.9 and needs only the standard library.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

Share = tuple[int, str, int, int, int]
"""Taped examples: the rank, the name of its batch, where they start and stop in that, and how many it has."""


@dataclass
class RankPlan:
    """Which taped tensors and batches stand for which of one rank's own."""

    tensors: dict[int, int] = field(default_factory=dict)
    """The taped tensor's number, by that of its own."""
    batches: dict[str, str] = field(default_factory=dict)
    """The taped batch's key, by that of its own."""
    keeps: list[int] = field(default_factory=list)
    """Tensors that keep their own starting values: what they hold when they first show is a result."""
    window_lengths: list[int] = field(default_factory=list)
    """The number of micro-batches in each of its updates."""
    other_mode: list[int] = field(default_factory=list)
    """The updates in which its model is in another mode than the first run's."""
    raw_gradients: bool = True
    """Whether the first run's ranks agree on their gradients as soon as backward ends."""
    sources: list[int] = field(default_factory=list)
    """The taped ranks that it takes tensors from. The first gives it buffers and random states."""
    places: dict[int, dict[int, int]] = field(default_factory=dict)
    """Where the taped ranks hold other tensors: for each, what `tensors` calls a tensor, by its number there."""
    random_state: bool = True
    """Whether it is given the first run's random states."""
    inline: dict[str, list[Share]] = field(default_factory=dict)
    """By update and micro-batch: batches that come from no DataLoader, and are swapped where they enter the model."""
    resharded: dict[str, list[Share]] = field(default_factory=dict)
    """For --equivalent, in place of `batches`."""
    given: dict[int, list[tuple[list[tuple[int, int]], dict[str, Any]]]] = field(default_factory=dict)
    """By update: spans of tensors, and the first run's rate or settings for them, where the user has allowed others."""
    by_index: bool = True
    """Whether both data sets hold each example under the same index."""
    random_stream: bool = False
    """Whether both runs' streams give other values in each epoch, so that only their distributions can be compared."""
    copies: bool = False
    """Whether it follows a tape of its own, and takes every field as it was."""


def checks_folder(plan: str) -> str:
    """Where the run that follows the plan in this file tells what it found of its own values."""
    return f"{plan}-checks"


def plans_to_json(plans: dict[int, RankPlan]) -> str:
    return json.dumps({rank: asdict(plan) for rank, plan in plans.items()})


def plans_from_json(text: str) -> dict[int, RankPlan]:
    plans = {int(rank): RankPlan(**fields) for rank, fields in json.loads(text).items()}
    for plan in plans.values():  # JSON's keys are all text.
        plan.tensors = {int(number): theirs for number, theirs in plan.tensors.items()}
        plan.places = {int(rank): {int(n): at for n, at in each.items()} for rank, each in plan.places.items()}
        plan.given = {int(update): given for update, given in plan.given.items()}
    return plans
