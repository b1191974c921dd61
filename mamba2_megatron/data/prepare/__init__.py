"""From text to token files. `job` runs `inputs`, `rows`, `texts`, `encode`, `output`."""
