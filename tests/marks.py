"""Marks for some of a test's parameters."""

import pytest


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
