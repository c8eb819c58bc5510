"""What the recorder does in each part of an update."""
