"""Starts, watches and ends groups of processes."""
