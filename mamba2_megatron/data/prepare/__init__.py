"""From text to token files. `job` runs the stages: `inputs`, `rows`, `encode`, `output`."""
