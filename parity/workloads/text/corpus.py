"""Examples as text, before they are tokenised."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Files = dict[str, list[Path]]
"""The files of a data set, by the part that they play."""

Example = dict[str, Any]

INPUT_LIMIT, ANSWER_LIMIT = 128, 32


@dataclass
class Corpus:
    train: list[Example]
    validation: list[Example]
    notices: list[str] = field(default_factory=list)
    entities: list[str] = field(default_factory=list)
    """Of a graph: every entity's name."""
    answers: list[list[int]] = field(default_factory=list)
    """For each validation query, its own answer and then the other true ones, as places in `entities`."""


def hold_out(examples: list[Example], seed: int) -> Corpus:
    """Permute the examples, and hold out the first tenth, rounded up."""
    import torch

    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
    held = -(-len(examples) // 10)
    return Corpus([examples[i] for i in order[held:]], [examples[i] for i in order[:held]])
