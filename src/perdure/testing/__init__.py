"""Test workflows on the real engine: virtual time, replaced activities and crash exploration."""

from perdure.testing.environment import Environment, Stuck
from perdure.testing.exploring import CrashFailure, explore_crashes

__all__ = ["CrashFailure", "Environment", "Stuck", "explore_crashes"]
