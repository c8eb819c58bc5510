"""The device that the tests train on: the real one under `make test-gpu`, and otherwise the emulated one."""

import contextlib
import os
import sys
import warnings

import torch

DEVICE = os.environ.get("PARITY_TEST_DEVICE", "sim")
if DEVICE == "sim":
    import emulated

    emulated.STATE.float64 = "no-float64" not in sys.argv
    emulated.STATE.atomics = "atomics" in sys.argv


@contextlib.contextmanager
def measured(log):
    """Appends what happened inside: the host's waits, the bytes that came to it, and the device's peak memory."""
    module, counts = torch.get_device_module(DEVICE), {}
    if DEVICE == "sim":
        meter = emulated.METER
        meter.waits = meter.bytes_to_host = meter.states_set = 0
        module.reset_peak_memory_stats()
        yield
        counts = {"waits": meter.waits, "bytes": meter.bytes_to_host, "states_set": meter.states_set}
    elif DEVICE == "cuda":  # No other device tells of its waits.
        module.reset_peak_memory_stats()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module.set_sync_debug_mode("warn")
            yield
            module.set_sync_debug_mode("default")
        counts = {"waits": sum("called a synchronizing" in str(each.message) for each in caught)}
    else:
        yield
    log.append(counts | {"peak": module.max_memory_allocated() if counts else 0})
