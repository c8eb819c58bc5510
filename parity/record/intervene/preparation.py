"""Whether two loaders prepare examples alike, even where they augment or mask them at random.

Both prepare the same examples from the same seeds. If that gives the same values, they are alike. If not, they may
only draw in another order, so many draws of one are held against many of the other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...trace.format import Record, hexed
from ..devices import PLACEMENT
from ..digest.fields import leaves, readable
from ..digest.tensors import digests, of_text
from ..observe.loaders import LoaderPass
from ..observe.randomness import held_generators, seeded
from .distributions import DRAWS, out_of_reach, sampled, unlike_draws

Fields = dict[str, torch.Tensor]
Draw = dict[str, tuple[str, torch.Tensor]]
"""Each field's digest, and its values, or a sample of them if there are many."""

_PROBES, _FEW_EXAMPLES = 8, 32


def fields_of(batch: Any) -> Fields:
    return dict(readable(leaves(batch)))


def _digest(tensor: torch.Tensor) -> str:
    """Whatever its shape, and the width of its type."""
    kind = torch.float32 if tensor.is_floating_point() else None if tensor.is_complex() else torch.int64
    return hexed(digests([tensor.cpu().flatten().to(dtype=kind)])[0])


def _draw(fields: Fields) -> Draw:
    return {name: (_digest(tensor), sampled(tensor)) for name, tensor in fields.items()}


def _differing(first: Fields, second: Fields) -> set[str]:
    return {name for name in first if name not in second or _digest(first[name]) != _digest(second[name])}


def _without_padding(draws: list[torch.Tensor], from_end: bool) -> list[torch.Tensor]:
    """Cut to the width that all have."""
    sizes = [min(each) for each in zip(*(draw.shape for draw in draws))]
    return [draw[tuple(slice(-size, None) if from_end else slice(size) for size in sizes)] for draw in draws]


class Checked(NamedTuple):
    row: list[str] | None = None
    """The first field that is prepared otherwise: its name, and a description of each side's."""
    proven: bool = False
    """Whether the same seeds gave the same values."""


class Preparation:
    """What the data set and collate function of one pass make of given examples, when asked in this process."""

    def __init__(self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None) -> None:
        self.number, self._dataset, self._collate = source.number, iterator._dataset, iterator._collate_fn
        self._indexed = indices is not None and iterator._auto_collation
        self._generators = held_generators(self._dataset, self._collate) if self._indexed else []
        self._draws = False
        """Whether a generator has been seen to move."""
        self._varying: set[str] = set()
        self._unexplained: set[str] = set()
        """Fields that the loader delivered otherwise than they are made here, as when only its workers augment."""
        self._in_step: bool | None = None
        """Whether the other run's loader has drawn just as this one does, so far. None until that is asked."""
        self._taped = self._on_device = False
        if indices and (remade := fields_of(self.remake(indices))):
            few = indices[:_FEW_EXAMPLES]
            # A collate function may insist on whole batches.
            self._few = _FEW_EXAMPLES if self.remake(few) is not None else len(indices)
            self.reconsider(indices[: self._few], None, _PROBES)
            self._unexplained = _differing(fields_of(value), remade) - self._varying
        else:
            self._indexed = False

    @staticmethod
    def of(source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None) -> Preparation:
        """Kept on the iterator, so that it holds on to the data set no longer than the script does."""
        known: Preparation | None = getattr(iterator, "_parity_preparation", None)
        if known is None or known.number != source.number:
            known = iterator._parity_preparation = Preparation(source, iterator, value, indices)
        return known

    @property
    def random(self) -> set[str]:
        """The fields that come out differently each time for the same examples."""
        return self._varying | self._unexplained

    def remake(self, indices: list[int] | None, seed: int = 0) -> Any:
        """The batch that the loader would make of these examples, or None if it cannot be asked."""
        if indices is None or not self._indexed:
            return None
        # The guard has switched torch's modes off, and a widened loader's own batches are made under one.
        with seeded(seed, self._generators, self._on_device) as moved, torch._C._EnableTorchFunction():
            before = PLACEMENT.random_states()
            try:
                many = getattr(self._dataset, "__getitems__", None)
                batch = self._collate(many(indices) if many else [self._dataset[index] for index in indices])
            except Exception:  # The index is not in this data set, or the data set works only inside a worker.
                return None
            self._draws = self._draws or moved()
            after = PLACEMENT.random_states()
        if self._on_device or all(torch.equal(state, after[name]) for name, state in before.items()):
            return batch
        self._on_device = True  # It draws there, so that generator needs the seed too.
        return self.remake(indices, seed)

    def reconsider(self, indices: list[int] | None, made: Fields | None, tries: int = 2) -> bool:
        """Whether more fields are random than was known. A rare augmentation may not show in a pass's first batch."""
        before = self.random
        if made is None or self._draws:
            first, *others = (fields_of(self.remake(indices, seed)) for seed in range(1, tries + 1))
            self._varying.update(*(_differing(first, other) for other in (*others, made or first)))
        return self.random != before

    def _many(self, indices: list[int], seed: int) -> list[Draw]:
        return [_draw(fields_of(self.remake(indices, seed + place))) for place in range(DRAWS)]

    def for_the_tape(self, key: str, value: Any, indices: list[int] | None) -> Record:
        """What another run needs to `check` its own preparation of this batch."""
        record: Record = {"indices": indices, "seed": of_text(key) >> 40, "draws": self._draws}
        if indices and (self._draws or self.random):
            remade = fields_of(self.remake(indices, record["seed"]))
            self._unexplained |= _differing(fields_of(value), remade) - self._varying if remade else set()
            record["seeded"] = _draw(remade)
            if not self._taped:
                few = indices[: self._few]
                record["many"], self._taped = (few, self._many(few, record["seed"])), True
        return record | {"random": sorted(self.random), "unexplained": sorted(self._unexplained)}

    def check(self, taped: Record, mine: Fields, pairs: dict[str, str], from_end: bool | None = None) -> Checked:
        """Judges the random fields. `mine` is the taped batch, remade from the taped seed.

        With `from_end`, the runs may pad integer fields to other widths: at the start if it is true.
        """
        random = {name: other for name, other in pairs.items() if name in self.random or other in taped["random"]}
        for name, other in random.items():
            could = (other in taped["random"] or taped["draws"], name in self.random or self._draws)
            if not all(could):
                return Checked([f"field {name}", *("random" if each else "the same each time" for each in could)])
        theirs, own = taped.get("seeded", {}), _draw({name: mine[name] for name in random if name in mine})
        apart = _apart(theirs, own, random)
        if random and "many" in taped:
            few, many = taped["many"]
            ours = (_draw(fields_of(self.remake(few, taped["seed"] + place))) for place in range(DRAWS))
            self._in_step = not apart and not any(_apart(*both, random) for both in zip(many, ours))
            if not self._in_step:
                # From other seeds, since the test takes the two sides' draws to be independent.
                return Checked(_unlike(many, self._many(few, taped["seed"] + DRAWS), random, from_end))
        elif apart and self._in_step:
            self._in_step = False
            return Checked(self._strays(taped, apart))
        unexplained = self._unexplained & random.keys() or {*taped["unexplained"]} & {*random.values()}
        return Checked(proven=not apart and not unexplained)

    def _strays(self, taped: Record, apart: dict[str, str]) -> list[str] | None:
        """For the first batch that the same seeds make otherwise, as when only some examples are wrong."""
        draws = self._many(taped["indices"], taped["seed"])
        for name, other in apart.items():
            if other in taped["seeded"] and all(name in draw for draw in draws):
                # Both, since one might have met a rare augmentation.
                theirs = [taped["seeded"][other][1], sampled(taped["fields"][other])]
                if described := out_of_reach(theirs, [draw[name][1] for draw in draws]):
                    return [f"field {name}", *described]
        return None


def _apart(theirs: Draw, mine: Draw, pairs: dict[str, str]) -> dict[str, str]:
    alike = {name for name, other in pairs.items() if name in mine and mine[name][0] == theirs.get(other, [None])[0]}
    return {name: other for name, other in pairs.items() if name not in alike}


def _unlike(theirs: list[Draw], mine: list[Draw], pairs: dict[str, str], from_end: bool | None) -> list[str] | None:
    for name, other in pairs.items():
        draws = [side[key][1] for sides, key in ((theirs, other), (mine, name)) for side in sides if key in side]
        if len(draws) < 2 * DRAWS:
            continue
        if from_end is not None and not draws[0].is_floating_point() and len({draw.shape for draw in draws}) > 1:
            if min(draw.dim() for draw in draws) < 2:  # Only a sample is left, which does not show the padding.
                continue
            draws = _without_padding(draws, from_end)
        if described := unlike_draws(draws[:DRAWS], draws[DRAWS:]):
            return [f"field {name}", *described]
    return None
