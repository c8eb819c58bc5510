"""Replay: tapes one run, and gives its state to another."""
