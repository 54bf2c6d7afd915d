description: ORE on VOC. Unlike the other methods it sees labelled unknown objects, after training
base: frcnn_voc
model:
  head: {name: ore}
data:
  fit: [coco:val2017]  # the published test lists draw on train2017
train: {steps: 32000, warmup: 0.003125}
