# Shard the weights within each node of eight GPUs, and replicate them across nodes.
shard_within: 8
