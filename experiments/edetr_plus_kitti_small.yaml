description: E-DETR with Eq. 8's overconfidence taken out of its scores, at a size that trains on a CPU
base: edetr_kitti_small
model:
  head: {undo_weight: true, self_calibration: false}
  matcher: {uncertainty_aware: false}
