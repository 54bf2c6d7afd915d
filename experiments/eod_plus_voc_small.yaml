description: EOD with class prototypes, objectness in its scores and box intervals, at a size that trains on a CPU
base: frcnn_voc_small
model:
  head: {name: prototype}
  box_head: {name: nig}
  postprocess: {objectness_power: 0.25}
