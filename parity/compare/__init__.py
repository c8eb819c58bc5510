"""Two traces in, a verdict and findings out. Pure and streaming: no process is started, and torch is not needed."""
