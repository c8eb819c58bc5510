"""What two runs that were each left to themselves say about luck, and about how one can follow the other."""
