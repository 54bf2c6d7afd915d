description: Deformable DETR fine-tuned on KITTI with its own loss and optimiser settings
model:
  detector: deformable_detr
  weights: SenseTime/deformable-detr
  class_map: {Car: car, Pedestrian: person, Cyclist: bicycle}
  sampling_rate: 0.1
data:
  train: [kitti:train]
  test: [kitti:val]
input: {aspect_ratio: 3.25, train_short_sides: [320, 352, 384, 416, 448], test_short_side: 384, max_long_side: 1456, bucket: 32}
# 24 epochs of 3,712 frames, with the drop at four fifths as in its COCO schedule.
train: {steps: 11136, batch_size: 8, optimizer: adamw, learning_rate: 2.0e-4, warmup: 0, drops: [0.8], clip_norm: 0.1}
