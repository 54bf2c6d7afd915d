description: Deformable DETR fine-tuned on Sim10K's cars with its own loss and optimiser settings
model:
  detector: deformable_detr
  weights: SenseTime/deformable-detr
  sampling_rate: 0.1
data:
  train: [sim10k:first8k@cars]
  test: [sim10k:last1k@cars, bdd100k:val@cars]
input: {train_short_sides: [448, 480, 512, 544, 576], test_short_side: 512, bucket: 32}
# 12 epochs of 8,000 images, with the drop at four fifths as in its COCO schedule.
train: {steps: 12000, batch_size: 8, optimizer: adamw, learning_rate: 2.0e-4, warmup: 0, drops: [0.8], clip_norm: 0.1}
