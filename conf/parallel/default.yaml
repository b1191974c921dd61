# Data parallelism takes the ranks that remain, with the weights sharded over all of them.
tp: 1
cp: 1
pp: 1
ep: 1
