description: E-DETR without Eq. 8's weight, which leaves scores overconfident, at a size that trains on a CPU
base: edetr_kitti_small
model:
  head: {iou_aware: false}
