description: E-DETR on Deformable DETR, by the paper's Table 5, on COCO
model:
  detector: deformable_detr
  weights: SenseTime/deformable-detr
  head: {name: beta}
  box_head: {name: nig}
data:
  train: [coco:train2017]
  test: [coco:val2017]
# 12 epochs of 118,287 images.
train: {steps: 177432, batch_size: 8, optimizer: adamw, learning_rate: 1.0e-4, weight_decay: 1.0e-3, warmup: 0, drops: [0.6663], clip_norm: 0.1}
