"""Runs sides, compares their traces, and follows up what the comparison finds. Commands and the API both call this."""
