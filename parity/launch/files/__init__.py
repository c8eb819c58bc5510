"""What a start does to files: what it wrote, what it took from earlier starts, and the view that keeps it off yours."""
