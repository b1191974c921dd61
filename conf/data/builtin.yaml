# The built-in corpus, asked for by name: a run may read it any number of times.
train: []
valid: []
max_builtin_epochs: null
