"""Other versions of packages: which exist, and environments that hold them."""
