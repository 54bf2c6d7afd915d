description: EOD from scratch on generated shapes, three of which appear only at test time
model:
  backbone: {name: test_resnet, pretrained: false, frozen_norms: false}
  fpn_width: 32
  rpn: {smallest_anchor: 16, aspect_ratios: [1], samples: 64, train_candidates: 60, test_candidates: 60, proposals: 32}
  roi: {samples: 24, foreground_fraction: 0.5, tower_width: 128}
  head:
    name: dirichlet
    # Clean shapes leave no wrong class with much evidence, so only the full KL term has anything to act on.
    kl_threshold: null
    kl_ramp: [0.1, 0.5]
    foreground_threshold: 0.025
    background_threshold: 0.3
    contrastive: {width: 32, queue_length: 64}
data:
  train: [shapes:train]
  val: [shapes:val]
  test: [shapes:test]
input: {train_short_sides: [96], test_short_side: 96, max_long_side: 96, bucket: 32}
train: {steps: 600, batch_size: 8, optimizer: adamw, learning_rate: 0.002, warmup: 0.05, drops: [0.8], evaluations: 1}
runtime: {images_per_pass: 8}
