"""dB, dC and the sums for the gradients of dt, D and the decays, for bf16 on Hopper.

It does the work of `score_grads.py` and `input_grads.py`, and reads their inputs once. It is in
Gluon, like `scan.py`. A program takes one half of a chunk, and a turn is one head of the group:

    loads.py  fetches a turn's tiles and decays
    pairs.py  takes the pairs of tokens within the half, and those across the two halves
    edges.py  takes the pairs with a token, or both, outside the chunk. It runs once for each side

A pair has two sides. Side 0 is its source, with x, B and the gradient of the leaving state. Side 1
is its reader, with dy, C and the entering state. Across the halves, the first half is side 0 and
the second side 1, so the number of a program's half is also that of its side in those pairs.

A first and a last turn bring the B or C of the other half, which is called far.
"""
