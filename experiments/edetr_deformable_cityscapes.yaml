description: E-DETR on Deformable DETR, by the paper's Table 5, on Cityscapes
base: deformable_cityscapes
model:
  head: {name: beta}
  box_head: {name: nig}
  sampling_rate: 1
train: {learning_rate: 1.0e-4, weight_decay: 1.0e-3, drops: [0.6663]}
