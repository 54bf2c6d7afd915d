description: The baseline at a size that trains on a CPU, with ResNet-18 on VOC2007 at 320 pixels
model:
  backbone: {name: resnet18.tv_in1k, frozen_stride: 4}
  fpn_width: 128
  rpn: {smallest_anchor: 16, train_candidates: 600, proposals: 300}
  roi: {samples: 64, tower_width: 512}
  head: {name: softmax}
data:
  train: [voc2007:trainval]
  val: [voc_coco:small_val]
  test: [voc2007:small_test, voc_coco:small_test]
input: {train_short_sides: [256], test_short_side: 256, max_long_side: 320, bucket: 32}
train: {steps: 2500, batch_size: 8, learning_rate: 0.01, warmup: 0.04, drops: [0.7, 0.9], clip_norm: 10, evaluations: 1}
runtime: {images_per_pass: 8, checkpoint_every: 100}
