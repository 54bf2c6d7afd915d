description: OpenDet at a size that trains on a CPU
base: frcnn_voc_small
model:
  head: {name: opendet, unknown_start: 0.04}
