"""What a run would cost, worked out from its settings alone.

`workload` says what each rank holds. From that, `activations` and `memory` count bytes on the GPU,
`traffic` counts bytes on the wire, and `passes` and `timeline` count seconds, with the rates in
`hardware`. `choice` goes by them to fill in the settings that a run leaves open.
"""

# The model's two ends count as two more kinds of layer, beside the letters of its pattern.
EMBEDDING, HEAD = "embedding", "head"
ENDS = EMBEDDING, HEAD
