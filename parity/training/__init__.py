"""The frame round a training run on any backend: its plan, its bookkeeping and its command line."""
