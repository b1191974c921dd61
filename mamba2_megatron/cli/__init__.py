"""The `m2m` commands. Each module has `add_arguments` and `run`, and imports torch late."""
