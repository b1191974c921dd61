"""Marks for some of a test's parameters."""

import pytest


def exhaustive(*values):
    marks = pytest.mark.slow, pytest.mark.exhaustive
    return [pytest.param(value, marks=marks) for value in values]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
