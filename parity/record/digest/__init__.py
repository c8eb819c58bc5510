"""Tensors to digests and sketches."""
