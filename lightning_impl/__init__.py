"""The three workloads in Lightning: `python -m lightning_impl WORKLOAD`."""
