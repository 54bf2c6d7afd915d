description: RT-DETR fine-tuned on KITTI with its own loss and optimiser settings
model:
  detector: rt_detr
  weights: PekingU/rtdetr_r50vd
  class_map: {Car: car, Pedestrian: person, Cyclist: bicycle}
data:
  train: [kitti:train]
  test: [kitti:val]
input: {aspect_ratio: 3.25, train_short_sides: [320, 352, 384, 416, 448], test_short_side: 384, max_long_side: 1456, bucket: 32}
# 24 epochs of 3,712 frames. It averages its weights and never drops the learning rate.
train: {steps: 11136, batch_size: 8, optimizer: adamw, learning_rate: 1.0e-4, warmup: 0, drops: [], clip_norm: 0.1, ema_decay: 0.9999}
runtime: {images_per_pass: 8}  # its encoder's batch norms are live
