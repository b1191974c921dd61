# With no files, a run reads the running Python's standard library as bytes.
train: []
valid: []
