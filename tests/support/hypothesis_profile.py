"""The settings of all property tests."""

# A `private` test's process does not need it. In a conftest.py, pytest would resolve the import.
__lazy_modules__ = ["hypothesis"]

from hypothesis import settings


def load_deterministic_profile():
    settings.register_profile("deterministic", derandomize=True, deadline=None, database=None)
    settings.load_profile("deterministic")
