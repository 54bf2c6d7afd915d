description: The DETR baseline at a size that trains on a CPU, with only its decoder and heads learning
model:
  detector: detr
  weights: facebook/detr-resnet-50
  class_map: {Car: car, Pedestrian: person, Cyclist: bicycle}
  frozen_encoder: true
data:
  train: [kitti:small_train]
  val: [kitti:small_val]
  test: [kitti:small_test]
input: {aspect_ratio: 3.25, train_short_sides: [384], test_short_side: 384, bucket: 32}
train: {steps: 432, batch_size: 8, optimizer: adamw, learning_rate: 1.0e-4, warmup: 0, drops: [0.6667], clip_norm: 0.1, evaluations: 1}
runtime: {images_per_pass: 8, checkpoint_every: 100}
