"""What a workload is, and the three that are built in."""
