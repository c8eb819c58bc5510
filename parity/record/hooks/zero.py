"""DeepSpeed's ZeRO stages 1 and 2, which step on a flat copy of each rank's share, one parameter group at a time."""

from __future__ import annotations

from typing import Any

import torch

from ..guard import Guard, Hook
from ..imports import when_imported
from ..phases.step import Step
from ..recorder import Recorder


def attach(guard: Guard, recorder: Recorder) -> None:
    def built(zero: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        for group, partition in enumerate(zero.single_partition_of_fp32_groups):
            place = torch.distributed.get_rank(zero.real_dp_process_group[group])
            start = zero.parallel_partitioned_bit16_groups[group][place].storage_offset()
            offsets = [(parameter, parameter.storage_offset() - start) for parameter in zero.bit16_groups[group]]
            recorder.census.partitions.append((partition, offsets))

    def step(zero: Any, /, *args: Any, **kwargs: Any) -> Hook:
        watched, updates = recorder.optimizers.watch(zero.optimizer), recorder.updates
        watched.all_groups = zero.optimizer.param_groups
        try:
            yield
        finally:
            watched.all_groups = None
        if recorder.updates == updates and zero.overflow and recorder.window.micros and not recorder.finish.begun:
            Step(recorder).stepping(zero.optimizer)
            Step(recorder).stepped(zero.optimizer, skipped=True)

    def attach_to(module: Any) -> None:
        guard.wrap(module.DeepSpeedZeroOptimizer, "__init__", built)
        guard.wrap(module.DeepSpeedZeroOptimizer, "step", step)

    if not recorder.like_format_1:
        when_imported("deepspeed.runtime.zero.stage_1_and_2", lambda module: guard.run(attach_to, module))
