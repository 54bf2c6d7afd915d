description: ORE at a size that trains on a CPU
base: frcnn_voc_small
model:
  head: {name: ore}
data:
  fit: [voc_coco:small_val]
