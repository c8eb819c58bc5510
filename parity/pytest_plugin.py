"""The pytest plugin, for `-p parity.pytest_plugin`."""

from pytest_parity import Parity, parity, pytest_addoption

__all__ = ["Parity", "parity", "pytest_addoption"]
