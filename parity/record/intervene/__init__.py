"""Replay and equivalence: tapes one run, and gives its state to another."""
