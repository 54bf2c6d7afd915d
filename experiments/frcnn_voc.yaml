description: The EOD paper's baseline, Faster R-CNN R50-FPN with a cosine softmax head, on VOC
# All that is not set here is the paper's recipe by default: see `edet show frcnn_voc`.
model:
  head: {name: softmax}
data:
  train: [voc2007:train, voc2012:trainval]
  val: [voc2007:val]
  test: [voc2007:test, voc_coco:20, voc_coco:40, voc_coco:60, voc_coco:2500, voc_coco:5000, voc_coco:20000]
