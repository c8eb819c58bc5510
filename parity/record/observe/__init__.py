"""What the recorder keeps of each thing that a script does."""
