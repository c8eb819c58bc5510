"""An optimizer's step."""

from __future__ import annotations

from typing import Any

from ..observe.operations import GUARD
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
        earlier = window.gradients_so_far if watched.all_groups else {}
        scale = getattr(optimizer, "grad_scale", None)
        if scale is None or recorder.like_format_1 or recorder.settings.get("for_replay"):
            earlier.update(recorder.census.read(entries, gradients=True))
        else:  # A fused optimizer takes the loss scale out inside its step.
            for entry in entries:
                if (gradient := entry.grad) is not None:
                    earlier.update(recorder.census.summarise({entry.number: gradient / float(scale)}))
        stage = recorder.census.stage(earlier, changed_only=False)
        raw = window.probes.get(watched.number)
        stage.update(probe=raw, changed=watched.gradient_probe() != raw)
        if clip := window.clip:
            norm = float(clip["norm"]) if "norm" in clip else None
            stage["clip"] = clip | {"before": clip["before"].get(watched.number), "norm": norm}
        window.step["gradients"] = stage
        if "optimizer" not in window.step:  # LBFGS comes here after each call of its closure.
            window.step["optimizer"] = watched.describe(recorder.census, len(recorder.optimizers.live()))
            window.step["state"] = watched.state_if_due(recorder.census)
            recorder.companion.settings(optimizer)
        recorder.companion.stepping(entries)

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
