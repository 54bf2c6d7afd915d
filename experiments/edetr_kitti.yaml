description: E-DETR on DETR, by the paper's Table 5, on KITTI
base: detr_kitti
model:
  head: {name: beta}
  box_head: {name: nig}
train: {weight_decay: 1.0e-3}
