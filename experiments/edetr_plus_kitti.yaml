description: E-DETR with Eq. 8's overconfidence taken out of its scores, on KITTI
base: edetr_kitti
model:
  head: {undo_weight: true, self_calibration: false}
  matcher: {uncertainty_aware: false}
