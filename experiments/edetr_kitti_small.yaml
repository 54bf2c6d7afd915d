description: E-DETR at a size that trains on a CPU, with only its decoder and heads learning
base: detr_kitti_small
model:
  head: {name: beta}
  box_head: {name: nig}
train: {weight_decay: 1.0e-3}
