"""The checks, by what they look at. `table.py` says which stage each belongs to, and what it is given."""
