"""From two runs that were each left to themselves: what differs only by seed, and how one can follow the other."""
