description: E-DETR on RT-DETR, by the paper's Table 5, on KITTI
base: rt_kitti
model:
  head: {name: beta}
  box_head: {name: nig}
train: {weight_decay: 1.0e-3, drops: [0.6663], ema_decay: null}
