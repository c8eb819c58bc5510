"""The three workloads as a raw Accelerate loop: `python -m accelerate_impl WORKLOAD`."""
