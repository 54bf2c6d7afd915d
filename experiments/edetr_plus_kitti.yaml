description: E-DETR without Eq. 8's weight, which leaves scores overconfident, on KITTI
base: edetr_kitti
model:
  head: {iou_aware: false}
