"""Workloads in Lightning: `python -m lightning_impl WORKLOAD`."""
