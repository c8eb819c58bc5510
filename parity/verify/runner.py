"""Records sides into one run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.console import say
from parity.launch.bars import Bars
from parity.launch.divergence import Divergence
from parity.launch.nodes import Peers
from parity.launch.process import supervise
from parity.launch.recording import Recording
from parity.launch.sides import Side
from parity.trace.reader import Trace
from parity.verify.rules import Rules


@dataclass(frozen=True)
class Recorded:
    name: str
    trace: Trace
    side: Side | None = None
    """How to run it again; None for a stored trace."""
    seconds: float = 0.0

    @property
    def failed(self) -> bool:
        return self.trace.manifest.status == "failed"


class Runner:
    """Traces go to `out/NAME`, logs to `out/logs/NAME.log`, and a backend's own output to `out/work/NAME`."""

    def __init__(self, out: Path, rules: Rules, peers: Peers | None = None, total: int | None = None) -> None:
        self.out, self.rules, self.peers, self.total = out, rules, peers or Peers(), total or rules.max_steps
        self.runs = 0

    def record(self, name: str, side: Side, against: Recorded | None = None, **settings: Any) -> Recorded:
        return self.record_together({name: side}, against, **settings)[0]

    def record_together(
        self,
        sides: dict[str, Side],
        against: Recorded | None = None,
        halt: bool = True,
        purpose: str = "",
        **settings: Any,
    ) -> list[Recorded]:
        """Run the sides at the same time. With `halt`, end them once they diverge from each other or from `against`."""
        rules, leads = self.rules, self.peers.leads
        folders = [*([against.trace.path] if against else []), *(self.out / name for name in sides)]
        may_halt = halt and not (rules.keep_going or rules.tolerance or self.peers.count > 1)
        divergence = Divergence(*folders) if may_halt and len(folders) == 2 and folders[0].parent == self.out else None
        say(f"Running {' and '.join(side.label for side in sides.values())}{purpose}")
        recordings: list[Recording] = []
        with Bars() as bars:

            def tick() -> None:
                for recording in recordings:
                    bars.show(recording.side.label, recording.updates, settings.get("max_steps") or self.total)
                    recording.end_if_stopped()
                crashed = any(recording.job.seconds and recording.failure() for recording in recordings)
                if crashed or (divergence and divergence.settled(min(recording.updates for recording in recordings))):
                    for recording in recordings:
                        if not recording.job.seconds and not recording.all_ended("finished"):
                            recording.job.stop()

            try:
                for name, side in sides.items():
                    log = self.out / "logs" / (f"{name}.log" if leads else f"{name}-node{self.peers.rank}.log")
                    own = {"max_steps": rules.max_steps, **settings}
                    recordings.append(Recording(side, self.out / name, self.out / "work" / name, log, own, leads))
                    self.runs += 1
                supervise([recording.job for recording in recordings], rules.timeout, tick)
            finally:
                for recording in recordings:
                    recording.job.end()
        return [self._finish(name, recording) for name, recording in zip(sides, recordings, strict=True)]

    def _finish(self, name: str, recording: Recording) -> Recorded:
        failures: Sequence[str] = self.peers.gather(f"the end of {name}", recording.failure() or "")
        if self.peers.leads:
            trace = recording.finish(next(filter(None, failures), None))
        self.peers.gather(f"the trace of {name}", "")
        return Recorded(
            name, trace if self.peers.leads else Trace.open(recording.trace), recording.side, recording.job.seconds
        )
