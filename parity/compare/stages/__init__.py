"""The checks of each stage, with the evidence that they give. `compare.table` puts them in order."""
