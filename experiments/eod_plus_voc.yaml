description: EOD with class prototypes, objectness in its scores and box intervals, on VOC
base: frcnn_voc
model:
  head: {name: prototype}
  box_head: {name: nig}
  postprocess: {objectness_power: 0.25}
