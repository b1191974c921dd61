"""The typed settings, one module for each part of the system, with their cross-checks."""
