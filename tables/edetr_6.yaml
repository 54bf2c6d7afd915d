title: "E-DETR, Table 6: COCO, clean and corrupted"
note: Deformable DETR, 12 epochs. The paper does not say how it corrupts; we draw a kind and a severity for each image.
decimals: 1
shrink: [model.frozen_encoder=true, train.steps=432, "input.train_short_sides=[384]", input.test_short_side=384]
columns:
  - {title: COCO, data: coco:val2017, small: coco:val2017, metrics: [D-ECE, AP]}
  - {title: Corrupted COCO, data: coco_c:val2017, small: coco_c:val2017, metrics: [D-ECE, AP]}
rows:
  - {name: E-DETR, experiment: edetr_deformable_coco, published: [10.3, 38.3, 10.7, 14.7]}
