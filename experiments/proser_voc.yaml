description: PROSER on VOC, by the recipe of OpenDet's authors
base: frcnn_voc
model:
  head: {name: proser}
train: {steps: 32000, warmup: 0.003125}
