description: EOD at a size that trains on a CPU
base: frcnn_voc_small
model:
  # Chosen on voc_coco:small_val. A run this short gathers little evidence, and the paper's 0.02 would
  # reject most right detections.
  head: {name: dirichlet, foreground_threshold: 0.08}
