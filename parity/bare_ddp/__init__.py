"""The run contract in plain torch: the yardstick for tests and for `parity bench`."""
