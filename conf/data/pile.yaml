# The token files of `m2m prepare ... --output PREFIX --valid-share 0.001`. PILE names the prefix.
train:
  - ${oc.env:PILE,data/pile}
valid:
  - ${oc.env:PILE,data/pile}-valid
