"""The trace format, which docs/trace.md describes."""
