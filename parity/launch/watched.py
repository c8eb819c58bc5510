"""A side's job, with one of the recorder's modules loaded into each of its processes."""

import contextlib
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from parity.console import say
from parity.errors import RunFailed
from parity.launch.files.footprint import FilePolicy, FileWatch, Footprint
from parity.launch.process import Command, Job, lives
from parity.launch.sides import Side
from parity.launch.staging import search_path, stage_libraries, stage_recorder
from parity.record.config import RecordConfig
from parity.storage import atomically, remove

_SECONDS_FOR_A_PARENT, _SECONDS_TO_UNWIND = 10, 120
_DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLASH_ATTENTION_DETERMINISTIC": "1"}
_ABORT_AT_EXIT = "terminate called without an active exception"


@dataclass(frozen=True)
class Places:
    work: Path
    """For the side's own output."""
    log: Path | None
    """None to let its output through."""
    scratch: Path
    """Ours, until the side has ended."""

    @classmethod
    def beside(cls, work: Path, log: Path) -> "Places":
        return cls(work, log, work.with_name(f".{log.stem}"))


class Watched:
    """Call `close` however it ends."""

    def __init__(
        self,
        side: Side,
        places: Places,
        config: RecordConfig,
        policy: FilePolicy | None = None,
        ours: tuple[Path, ...] = (),
    ) -> None:
        """With a `policy`, its use of files is watched, apart from the folders that are `ours`."""
        self.side, self.places, self.scratch, self.footprint = side, places, places.scratch, Footprint()
        (self.scratch / "pulse").mkdir(parents=True, exist_ok=True)
        places.work.mkdir(parents=True, exist_ok=True)
        command = side.command(places.work)
        self.cwd = command.cwd or Path.cwd()
        self.files = (
            FileWatch(side.words, command, self.scratch, places.work, list(ours), policy, side.checkout)
            if policy
            else None
        )
        self.pulses: dict[str, dict[str, Any]] = {}
        self._stopped_at = self._ranks_gone_at = 0.0
        self._runs_on = False
        try:
            self.job = Job(self._loaded(command, config), places.log, self._read_pulses, self._training)
        except BaseException:
            if self.files:
                self.files.discard()
            raise
        if self.files:
            self.job.on_family = self.files.look_at
            if not config.rerun:
                self.job.seconds_since_a_save = self.files.seconds_since_a_save

    def _loaded(self, command: Command, config: RecordConfig) -> Command:
        """The command with the recorder inside it, and its view around it."""
        config = replace(
            config,
            pulse=str(self.scratch / "pulse"),
            libraries=str(stage_libraries()),
            installer=[find_uv_bin(), "pip", "install"],
            hold=config.rerun and command.wrapped,
            files=self.files.config if self.files else None,
        )
        with atomically(self.scratch / "config.json") as file:
            file.write_text(config.to_json())
        env = {
            "PYTHONPATH": search_path(stage_recorder(), then=(os.environ | command.env).get("PYTHONPATH")),
            "PARITY_RECORD": str(self.scratch / "config.json"),
            "PARITY_METRICS": str(self.scratch / "metrics.jsonl"),
            "PARITY_OUT": str(self.places.work),
            "PARITY_OUTER_RANK": os.environ.get("RANK", ""),
        }
        if config.deterministic:
            env |= {name: value for name, value in _DETERMINISTIC.items() if name not in os.environ | command.env}
        if config.rerun:  # Whatever it saves as it ends is thrown away, so there is no need to wait for that.
            command = replace(command, env=command.env | {"PARITY_RERUN": "1"}, grace=min(command.grace, 2))
        scratch = [str(self.scratch)]
        if view := self.files and self.files.view:
            try:
                command, scratch = view.around(command), view.scratch + scratch
            except OSError as error:
                raise RunFailed(f"{self.side.label} could not be isolated: {error}.") from None
        return replace(command, env=command.env | env, scratch=tuple(scratch))

    def close(self) -> None:
        """Ends the job, throws its view away, and removes the scratch folder, which may hold the user's text."""
        self.job.end()
        if not self.scratch.exists():
            return
        try:
            self._read_pulses()
            if self.files:
                self.footprint = self.files.finish()
            self._salvage()
        finally:
            remove(self.scratch)

    def _salvage(self) -> None:
        """Takes what is wanted from the scratch folder."""

    def failure(self) -> str | None:
        self._read_pulses()
        aborted = self.all_ended("finished") and not self.job.stalled and _ABORT_AT_EXIT in self.job.log_tail()
        return None if aborted or self.all_ended("stopped") else self.job.failure()

    def _read_pulses(self) -> object:
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.scratch / "pulse"):
                with contextlib.suppress(OSError, ValueError), open(entry) as file:
                    self.pulses[entry.name] = json.load(file)
        return [pulse["time"] for pulse in self.pulses.values()]

    def _ranks(self) -> list[dict[str, Any]]:
        return [pulse for pulse in self.pulses.values() if pulse["world"]]

    def _training(self) -> bool:
        return any(not pulse["ending"] and lives(pulse["pid"]) for pulse in self._ranks())

    def all_ended(self, *endings: str) -> bool:
        ranks = self._ranks()
        return bool(ranks) and len(ranks) >= ranks[0]["world"] and all(pulse["ending"] in endings for pulse in ranks)

    @property
    def updates(self) -> int:
        """Updates that every rank has made."""
        return min((pulse["updates"] for pulse in self._ranks()), default=0)

    @property
    def held(self) -> bool:
        """Whether the ranks of a rerun are done, and wait to be killed with their wrapper."""
        return self.all_ended("stopped", "finished") and all(pulse.get("held") for pulse in self._ranks())

    def end_early(self) -> None:
        """Unless it has begun to write over the user's files, which would then hold a part of a run for good."""
        if self.job.seconds or self.all_ended("finished") or self._runs_on:
            return
        if not self.files or self.files.view:
            self.job.stop()
            return
        self.job.let_a_save_finish()
        self._runs_on = self.files.has_replaced_files()
        if self._runs_on:
            say(f"{self.side.label} has diverged. It has written over files of yours, so it is let finish.")
        else:
            self.job.kill()  # Given SIGTERM, it might save over one.

    def end_if_stopped(self) -> None:
        """`max_steps` has ended the ranks. They get time to unwind and save, and a waiting parent little."""
        if self.held and not self.job.seconds:
            self.job.kill()
        if not self.all_ended("stopped"):
            return
        now = time.monotonic()
        self._stopped_at = self._stopped_at or now
        if not any(lives(pulse["pid"]) for pulse in self._ranks()):
            self._ranks_gone_at = self._ranks_gone_at or now
        if now - self._stopped_at > _SECONDS_TO_UNWIND or now - (self._ranks_gone_at or now) > _SECONDS_FOR_A_PARENT:
            self.job.stop()
