# Muon for the layers' matrices and AdamW for the rest, at one rate and one weight decay.
defaults:
  - adamw
  - _self_

name: muon
