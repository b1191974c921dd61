"""One file for each kind of parallelism. None of them knows which layers the model has."""
