"""An optimizer's step."""

from __future__ import annotations

from typing import Any

from ...trace.format import Record
from ..digest.transfers import Later, now
from ..observe.entries import Entry
from ..observe.operations import GUARD
from ..observe.optimizers import Watched
from ..recorder import Recorder


class Step:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def stepping(self, optimizer: Any) -> None:
        """The gradients are final: any closure has run."""
        recorder = self.recorder
        recorder.session.open(True, recorder.setup)
        window, watched, known = recorder.window, recorder.optimizers.watch(optimizer), len(recorder.census.entries)
        entries = watched.in_this_step(recorder.census)
        recorder.census.note_initial(
            [entry for entry in recorder.census.entries[known:] + entries if entry.initial is None]
        )
        recorder.events.note("step", watched.number)
        if recorder.operations.due:
            GUARD.run(recorder.operations.note_writers, recorder.census.entries)
        window.step["gradients"] = self._gradients(watched, entries, getattr(optimizer, "grad_scale", None))
        if "optimizer" not in window.step:  # LBFGS comes here after each call of its closure.
            window.step["optimizer"] = watched.describe(recorder.census, len(recorder.optimizers.live()))
            window.step["state"] = watched.state_if_due(recorder.census)
            recorder.companion.settings(optimizer)
        recorder.companion.stepping(entries)

    def _gradients(self, watched: Watched, entries: list[Entry], scale: Any) -> Later[Record]:
        recorder = self.recorder
        census, window = recorder.census, recorder.window
        if scale is None or recorder.like_format_1 or recorder.config.for_replay:
            reads = [census.read_later(entries, gradients=True)]
        else:  # A fused optimizer takes the loss scale out inside its step.
            scale = float(scale)
            reads = [census.summarise({e.number: grad / scale}) for e in entries if (grad := e.grad) is not None]
        earlier = window.gradients_so_far if watched.all_groups else {}
        raw, final, clip = window.probes.get(watched.number, now(None)), watched.gradient_probe(), window.clip

        def stage() -> Record:
            for read in reads:
                earlier.update(read())
            record = census.stage(earlier, changed_only=False) | {"probe": raw(), "changed": final() != raw()}
            if clip:
                norm, before = (float(clip["norm"]()) if "norm" in clip else None), clip["before"].get(watched.number)
                record["clip"] = clip | {"before": before and before(), "norm": norm}
            return record

        return now(stage()) if watched.all_groups else stage

    def stepped(self, optimizer: Any, skipped: bool) -> None:
        recorder = self.recorder
        watched = recorder.optimizers.watch(optimizer)
        if recorder.finish.begun:
            recorder.end_training()
        elif not watched.has_more_steps:
            watched.stepped()
            recorder.write_update(watched, skipped)

    def stepping_inside_backward(self, optimizer: Any) -> None:
        """All the steps inside one backward pass make one update."""
        recorder = self.recorder
        watched = recorder.optimizers.watch(optimizer)
        watched.stepped()
        recorder.window.inside_backward.append(watched)
        recorder.window.gradients_so_far.update(recorder.census.read(watched.entries(recorder.census), gradients=True))
