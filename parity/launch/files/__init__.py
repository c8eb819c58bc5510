"""What a start does to files: what it wrote, what it took from earlier starts, and how a rerun is undone."""
