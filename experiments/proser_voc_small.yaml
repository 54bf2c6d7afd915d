description: PROSER at a size that trains on a CPU
base: frcnn_voc_small
model:
  head: {name: proser}
