"""From text to token files (`prepare`), and from token files to batches (`training_data`)."""
