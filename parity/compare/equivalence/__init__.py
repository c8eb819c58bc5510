"""Deals one run's examples to another layout, and scores what the two then measure."""
