"""Times backends from outside, and says what the times mean."""
