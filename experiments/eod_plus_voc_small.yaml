description: EOD with box intervals, at a size that trains on a CPU
base: eod_voc_small
model:
  box_head: {name: nig}
