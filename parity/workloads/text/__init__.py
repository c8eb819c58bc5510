"""What the built-in workloads share: text is fetched, read and tokenised once, for a model of transformers."""
