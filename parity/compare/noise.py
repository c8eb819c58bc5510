"""The evidence that a script does not repeat itself."""

from parity.compare.evidence import Evidence, Found, Who


class Noise(Evidence):
    cause = "nondeterminism"
    first: Found
    """Where `side` first differs from its own second run."""

    def sentence(self, a: Who, b: Who) -> str:
        stage = f"it first differs at the stage {self.first.cause}"
        return f"{self.side} does not repeat itself. Run twice, {stage}: {self.first.text()}"


class NoiseUnderReplay(Evidence):
    cause = "nondeterminism"
    first: Found
    """The difference from the other run that it leaves unproven."""

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} does not repeat itself from the same state."


def noise(first: Found, side: Who) -> Found:
    evidence = Noise(
        first, side=side, subject=first.cause, distance=first.evidence.distance, where=first.evidence.where
    )
    evidence.rows = [[f"{name} ({side}, twice)", *values] for name, *values in first.rows]
    return Found(evidence, first.sides, first.update, first.rank, first.ranks, detailed=first.detailed)


def noise_under_replay(first: Found, side: Who) -> Found:
    known = first.evidence
    evidence = NoiseUnderReplay(first, side=side, subject=first.subject, rows=first.rows, distance=known.distance)
    evidence.where, evidence.alternatives = known.where, known.alternatives
    return Found(evidence, first.sides, first.update, first.rank, first.ranks)
