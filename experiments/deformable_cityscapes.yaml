description: Deformable DETR fine-tuned on Cityscapes with its own loss and optimiser settings
model:
  detector: deformable_detr
  weights: SenseTime/deformable-detr
  class_map: {rider: person}
  sampling_rate: 0.1
data:
  train: [cityscapes:train]
  test: [cityscapes:val, foggy_cityscapes:val, bdd100k:val@cityscapes]
input: {train_short_sides: [448, 480, 512, 544, 576], test_short_side: 512, bucket: 32}
# 24 epochs of 2,975 images, with the drop at four fifths as in its COCO schedule.
train: {steps: 8928, batch_size: 8, optimizer: adamw, learning_rate: 2.0e-4, warmup: 0, drops: [0.8], clip_norm: 0.1}
