"""One side held against others, plainly or under replay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from parity.compare.engine import compare
from parity.compare.result import Result
from parity.launch.sides import Side
from parity.verify.control import LUCK, follow_up
from parity.verify.replay import Taped, taped
from parity.verify.runner import Recorded, Runner

Keys = tuple[str, str]


def judge(
    runner: Runner, a: Recorded, b: Recorded, keys: Keys, same_script: bool = False, control: bool = True
) -> Result:
    result = compare(a.trace, b.trace, runner.rules.tolerance, keys)
    for key, recorded in zip(keys, (a, b), strict=True):
        result.sides[key]["seconds"] = round(recorded.seconds, 1) or None
    if control:
        follow_up(result, a, b, runner, same_script)
    return result


class Reference:
    """A side that has been recorded once."""

    def __init__(self, runner: Runner, first: Recorded, tape: Taped | None) -> None:
        self.runner, self.first, self.tape = runner, first, tape
        self.latest: Recorded | None = None
        """The last side that was held against it, as it ran by itself."""

    def against(
        self, name: str, side: Side, keys: Keys = ("a", "b"), same_script: bool = False, control: bool = True
    ) -> Result:
        if self.tape:
            self.latest = self.tape.watch(name, side)
            return self.tape.against(name, self.latest, keys)
        self.latest = self.runner.record(name, side, against=self.first)
        return judge(self.runner, self.first, self.latest, keys, same_script, control)


@contextmanager
def reference(runner: Runner, name: str, side: Side) -> Iterator[Reference]:
    with ExitStack() as stack:
        tape = stack.enter_context(taped(runner, name, side)) if runner.rules.replay.replay else None
        yield Reference(runner, tape.first if tape else runner.record(name, side), tape)


def suggest_replay(result: Result) -> None:
    by_luck = any(f.cause in LUCK or (f.cause == "nondeterminism" and f.subject in LUCK) for f in result.findings)
    if by_luck and not result.extra.get("replay"):
        result.notes.append(
            "If this is only luck, run again with --replay: it takes luck out, and lists every other difference."
        )


def worst_of(results: dict[str, Result]) -> Result:
    """The result that matters most, with all of them as its grid."""
    order = ["inconclusive", "diverged", "close", "identical"]
    grid = [
        {"name": name, **{key: value for key, value in result.to_json().items() if key in _GRID_KEYS}}
        for name, result in results.items()
    ]
    worst = min(
        results.values(), key=lambda r: (order.index(r.verdict), min((f.update for f in r.findings), default=0))
    )
    if len(results) > 1:
        worst.extra["grid"] = grid
    return worst


_GRID_KEYS = ("verdict", "updates", "findings", "reason", "metrics", "differences")
