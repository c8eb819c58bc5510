"""Records sides into one run folder."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.console import say
from parity.launch.bars import Bars
from parity.launch.files.footprint import FilePolicy, Footprint
from parity.launch.nodes import Peers
from parity.launch.process import supervise
from parity.launch.recording import Divergence, Recording
from parity.launch.sides import Side
from parity.launch.watched import Places
from parity.record.config import RecordConfig
from parity.storage import remove
from parity.trace.reader import Trace
from parity.verify.rules import Rules


@dataclass(frozen=True)
class Recorded:
    name: str
    trace: Trace
    side: Side | None = None
    """How to run it again; None for a stored trace."""
    seconds: float = 0.0
    remarks: list[str] = field(default_factory=list)


@dataclass
class _Count:
    """Of the starts of one command line."""

    made: int = 0
    planned: int = 0
    reruns: int = 0

    def next_rerun(self) -> str:
        """Counted apart, since planned starts may follow it, as in a bisection."""
        self.reruns += 1
        return f"rerun {self.reruns}"

    def next(self, starts: int) -> str:
        first, self.made = self.made + 1, self.made + starts
        which = f"start {first}" if starts == 1 else f"starts {first} and {self.made}"
        if self.made <= self.planned:
            return f"{which} of {self.planned}"
        return f"{which}, beyond the {self.planned} planned" if self.planned else which


class Runner:
    """Traces go to `out/NAME`, logs to `out/logs/NAME.log`, and a side's own output to `out/work/NAME`."""

    def __init__(self, out: Path, rules: Rules, peers: Peers | None = None, total: int | None = None) -> None:
        self.out, self.rules, self.peers, self.total = out, rules, peers or Peers(), total or rules.max_steps
        self.config = replace(rules.config, layers_at=1)
        """For a user's command. Its first update's layers are described, as it may not repeat them in a rerun."""
        self.runs, self._count = 0, _Count()
        self.commands: list[list[str]] = []
        """Those whose files must not feed a start."""
        self._firsts: list[tuple[Side, Footprint]] = []
        """The starts that stand for the user's own runs. Each finds the files of those before it."""
        self._originals: list[tuple[Side, Side]] = []
        self._kept: dict[str, Footprint | None] = {}
        self._remarked = False
        self._fed: dict[int, tuple[Path, tuple[Path, ...]]] = {}

    def under(self, rules: Rules, folder: str) -> "Runner":
        """For another question about the same sides. Its starts find the files as their first ones did."""
        other = copy.copy(self)
        other.out, other.rules, other.runs = self.out / folder, rules, 0
        other.out.mkdir(exist_ok=True)
        other.plan(rules.starts_to_pass)
        return other

    def plan(self, starts: int) -> None:
        """So many more will be made, unless one fails or a finding needs evidence."""
        self._count.planned = max(self._count.planned, self._count.made) + starts

    def treat_alike(self, side: Side, original: Side) -> None:
        """Starts of `side` find the files as the first start of `original` did."""
        self._originals.append((side, original))

    def keep_files(self, name: str) -> None:
        """What the rerun of that name saves takes the place of the files that `let_read` has given to a side."""
        self._kept[name] = None

    def let_read(self, side: Side, earlier: Recorded) -> None:
        """Every start of `side` may read what that first start wrote, and has its {out}."""
        files = (path for _, footprint in self._firsts for path in footprint.written)
        self._fed[id(side)] = self.out / "work" / earlier.name, tuple(map(Path, files))

    def record(
        self,
        name: str,
        side: Side,
        config: RecordConfig | None = None,
        against: Recorded | None = None,
        purpose: str = "",
        throwaway: bool = False,
        planned: bool = True,
    ) -> Recorded:
        config = config or self.rules.sparse(self.config if side.users else self.rules.config)
        return self.record_together({name: side}, config, against, True, purpose, throwaway, planned)[0]

    def rerun(self, name: str, side: Side, config: RecordConfig, purpose: str) -> Recorded:
        """A start for evidence, of which only the trace and the log are kept."""
        again = self.record(name, side, replace(config, rerun=True), purpose=purpose, planned=False)
        remove(self.out / "work" / name)
        return again

    def record_together(
        self,
        sides: dict[str, Side],
        config: RecordConfig,
        against: Recorded | None = None,
        halt: bool = True,
        purpose: str = "",
        throwaway: bool = False,
        planned: bool = True,
    ) -> list[Recorded]:
        """Run the sides at the same time. With `halt`, end them once they diverge from each other or from `against`.

        A `throwaway` start, as a rerun always is, stands for no run of the user's. No later one finds its files.
        """
        rules = self.rules
        folders = [*([against.trace.path] if against else []), *(self.out / name for name in sides)]
        may_halt = halt and not (rules.keep_going or rules.tolerance or self.peers.count > 1)
        divergence = Divergence(*folders) if may_halt and len(folders) == 2 and folders[0].parent == self.out else None
        labels = " and ".join(side.label for side in sides.values())
        say(f"Running {labels}{purpose} ({self._count.next(len(sides)) if planned else self._count.next_rerun()})")
        recordings: list[Recording] = []
        with Bars() as bars:

            def tick() -> None:
                for recording in recordings:
                    bars.show(recording.side.label, recording.updates, config.max_steps or self.total)
                    recording.end_if_stopped()
                crashed = any(recording.job.seconds and recording.failure() for recording in recordings)
                if crashed or (divergence and divergence.settled(min(recording.updates for recording in recordings))):
                    for recording in recordings:
                        recording.end_early()

            with ExitStack() as stack:
                for name, side in sides.items():
                    recordings.append(self._start(name, side, throwaway, config))
                    stack.callback(recordings[-1].close)
                supervise([recording.job for recording in recordings], rules.timeout, tick)
        return [self._finish(name, each, throwaway, config) for name, each in zip(sides, recordings, strict=True)]

    def _policy(
        self, name: str, side: Side, shared: tuple[Path, ...], throwaway: bool, config: RecordConfig
    ) -> FilePolicy:
        """Only the user's own whole run writes to the user's files."""
        footprints = tuple(footprint for _, footprint in self._firsts)
        before = len(footprints)
        if throwaway or config.rerun:  # It finds the files as its side's first start did.
            side = next((original for each, original in self._originals if each is side), side)
            before = next((place for place, (first, _) in enumerate(self._firsts) if first is side), 0)
        other_commit = bool(side.checkout and side.checkout.commit)
        isolated = throwaway or config.rerun or other_commit or config.max_steps is not None
        keeps = (isolated and not config.rerun) or name in self._kept
        saved = self.out / "work" / f"{name}-files" if keeps else None
        newer = tuple(filter(None, self._kept.values())) if id(side) in self._fed else ()
        return FilePolicy(self.commands, shared, isolated, footprints[:before], footprints[before:] + newer, saved)

    def _start(self, name: str, side: Side, throwaway: bool, config: RecordConfig) -> Recording:
        log = self.out / "logs" / (f"{name}.log" if self.peers.leads else f"{name}-node{self.peers.rank}.log")
        policy, (work, files) = None, self._fed.get(id(side)) or (self.out / "work" / name, ())
        if side.users:
            self.commands.append(side.words)
            policy = self._policy(name, side, self.rules.starts.shared + files, throwaway, config)
        self.runs += 1
        places = Places.beside(work, log)
        return Recording(side, self.out / name, places, config, policy, self.peers.leads)

    def _finish(self, name: str, recording: Recording, throwaway: bool, config: RecordConfig) -> Recorded:
        failures: Sequence[str] = self.peers.gather(f"the end of {name}", recording.failure() or "")
        if self.peers.leads:
            trace = recording.finish(next(filter(None, failures), None))
        self.peers.gather(f"the trace of {name}", "")
        if recording.files and not (throwaway or config.rerun):
            self._firsts.append((recording.side, recording.footprint))
        if recording.files and name in self._kept:
            self._kept[name] = recording.footprint
        remarks, view = [], recording.files and recording.files.view
        if view and view.shortfall:
            # A first start's trace says so itself.
            remarks = [f"In a rerun, {view.shortfall}"] if config.rerun and not self._remarked else []
            self._remarked = True
        trace = trace if self.peers.leads else Trace.open(recording.trace)
        return Recorded(name, trace, recording.side, recording.job.seconds, remarks)
