"""The ways in which two scripts' operations differ."""

from parity.compare.evidence import Evidence, Row, SourceLine, Who
from parity.trace.operations import Operation

Sides = tuple[Who, Who]


def place(operation: Operation, side: Who) -> str:
    """Its line, and whose that is unless the file's name says so."""
    if operation.where is None:
        return str(side)
    file = operation.where.rpartition(":")[0].rpartition("/")[2]
    whose = [] if file == side.label else [f"in {side}"]
    whose += [f"from {operation.via}"] if operation.via else []
    return f"{operation.where} ({', '.join(whose)})" if whose else operation.where


def lines(*shown: tuple[Operation | None, Who]) -> list[SourceLine]:
    return [SourceLine(side.label, each.where, each.source) for each, side in shown if each and each.where]


def other_arguments(mine: Operation, theirs: Operation) -> list[Row]:
    """One script may name an argument that the other gives by place."""
    a, b = mine.settings, theirs.settings
    rows: list[Row] = [
        [f"{mine.name}: {f'argument {key}' if key.isdigit() else key}", a[key], b[key]]
        for key in a
        if a[key] != b.get(key, a[key])
    ]
    rest = [{key: text for key, text in x.items() if key not in y and text != "None"} for x, y in ((a, b), (b, a))]
    if sorted(rest[0].values()) != sorted(rest[1].values()):
        shown = (", ".join(text if key.isdigit() else f"{key}={text}" for key, text in each.items()) for each in rest)
        rows.append([f"{mine.name}: arguments", *(text or "none" for text in shown)])
    return rows


class OneSided(Evidence):
    """Its side is the one that has it."""

    operation: Operation
    other: Who


class ExtraOperation(OneSided):
    def sentence(self, a: Who, b: Who) -> str:
        assert self.side
        return f"{place(self.operation, self.side)} calls `{self.operation.name}`, and {self.other} does not."


class DoneTwice(OneSided):
    first: Operation

    def sentence(self, a: Who, b: Who) -> str:
        assert self.side
        again = f"calls `{self.operation.name}` on what {self.first.where} has already put through it"
        return f"{place(self.operation, self.side)} {again}, and {self.other} does so only once."


class ExtraDraw(OneSided):
    def sentence(self, a: Who, b: Who) -> str:
        assert self.side
        what = f"draws from torch's global stream with `{self.operation.name}`"
        return f"{place(self.operation, self.side)} {what}, and {self.other} does not."


class CutsTheGradient(OneSided):
    def sentence(self, a: Who, b: Who) -> str:
        assert self.side
        how = "runs under no_grad" if self.operation.no_grad else f"calls `{self.operation.name}`"
        return f"{place(self.operation, self.side)} {how}, which stops the gradient there, and {self.other} does not."


class OwnBackward(OneSided):
    def sentence(self, a: Who, b: Who) -> str:
        assert self.side
        name = self.operation.custom
        what = f"belongs to {name}, which has its own backward" if name else f"calls `{self.operation.name}`"
        return f"{place(self.operation, self.side)} {what}, and {self.other} has nothing like it."


class WritesAlone(OneSided):
    def sentence(self, a: Who, b: Who) -> str:
        assert self.side
        what = f"writes {self.subject} with `{self.operation.name}`"
        return f"{place(self.operation, self.side)} {what}, and {self.other} does not."


class TwoSided(Evidence):
    operations: tuple[Operation, Operation]

    def places(self, a: Who, b: Who) -> tuple[str, str]:
        return place(self.operations[0], a), place(self.operations[1], b)


class OtherOperation(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        (mine, theirs), (x, y) = self.places(a, b), self.operations
        return f"{mine} calls `{x.name}` where {theirs} calls `{y.name}`."


class OtherOrder(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        (mine, theirs), (x, y) = self.places(a, b), self.operations
        return f"{mine} calls `{x.name}` before `{y.name}`, and {theirs} calls them the other way round."


class OtherShapes(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        return f"{' and '.join(self.places(a, b))} give `{self.operations[0].name}` the same values in other shapes."


class OtherDrawOrder(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        mine, theirs = self.places(a, b)
        return f"They make the same draws in another order: {mine} draws first in one, and {theirs} in the other."


class OtherArguments(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        return f"{' and '.join(self.places(a, b))} call `{self.operations[0].name}` with other arguments."


class OtherOperand(TwoSided):
    argument: str

    def sentence(self, a: Who, b: Who) -> str:
        which = f"argument {self.argument}" if self.argument[0].isdigit() else self.argument
        return f"{' and '.join(self.places(a, b))} give `{self.operations[0].name}` other tensors as {which}."


class OtherResult(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        return f"From the same arguments, `{self.operations[0].name}` gives other results at {self.both(a, b)}."

    def both(self, a: Who, b: Who) -> str:
        return " and ".join(self.places(a, b))


class OtherGradientThrough(OtherResult):
    def sentence(self, a: Who, b: Who) -> str:
        return f"The gradient first differs for the result of `{self.operations[0].name}`, at {self.both(a, b)}."


class Writers(TwoSided):
    def sentence(self, a: Who, b: Who) -> str:
        (mine, theirs), (x, y) = self.places(a, b), self.operations
        return f"{self.subject} was last written by `{x.name}` at {mine}, and by `{y.name}` at {theirs}."


class OtherWriters(Writers):
    pass


class OtherSeeds(Writers):
    pass
