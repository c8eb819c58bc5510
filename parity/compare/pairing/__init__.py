"""What is held against what: ranks, micro-batches and tensors."""
