"""How far a comparison looks: to the first cause, or for every independent one."""

from typing import Protocol

from parity.compare.evidence import Found


class Depth(Protocol):
    stops_at_first: bool

    def wants(self, findings: list[Found], update: int) -> bool:
        """Whether this update is still worth checking."""

    def add(self, findings: list[Found], new: Found) -> list[Found]: ...


class FirstCause:
    """All that follows the first difference is its consequence."""

    stops_at_first = True

    def wants(self, findings: list[Found], update: int) -> bool:
        return not findings or (bool(findings[0].evidence.gives_way_to) and update == findings[0].update + 1)

    def add(self, findings: list[Found], new: Found) -> list[Found]:
        if not findings or isinstance(new.evidence, findings[0].evidence.gives_way_to):
            return [new]
        return findings


class EveryCause:
    """Each cause once, at its first update. It needs a second run that is put back on the first after each stage."""

    stops_at_first = False

    def wants(self, findings: list[Found], update: int) -> bool:
        return True

    def add(self, findings: list[Found], new: Found) -> list[Found]:
        if any(known.cause == new.cause and known.update <= new.update for known in findings):
            return findings
        others = [known for known in findings if known.cause != new.cause]
        return sorted([*others, new], key=lambda known: known.update)
