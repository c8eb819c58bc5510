"""Two implementations of one model: whether their outputs agree, and the line at which their values part."""
