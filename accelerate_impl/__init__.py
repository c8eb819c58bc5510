"""Workloads as a raw Accelerate loop: `python -m accelerate_impl WORKLOAD`."""
