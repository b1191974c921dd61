# The Pile in GPT-2's tokens, as the paper's scaling laws and ablations read it.
train:
  - ${oc.env:PILE_GPT2,data/pile-gpt2}
valid:
  - ${oc.env:PILE_GPT2,data/pile-gpt2}-valid
