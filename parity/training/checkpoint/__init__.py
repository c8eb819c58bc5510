"""One checkpoint format for every backend: safetensors and JSON, with no pickle."""
