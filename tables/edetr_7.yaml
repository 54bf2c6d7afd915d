title: "E-DETR, Table 7: Cityscapes, clean and corrupted"
note: Deformable DETR, 12 epochs. The paper does not say how it corrupts; we draw a kind and a severity for each image.
decimals: 1
shrink: [model.frozen_encoder=true, train.steps=432, "input.train_short_sides=[384]", input.test_short_side=384]
columns:
  - {title: Cityscapes, data: cityscapes:val, small: cityscapes:val, metrics: [D-ECE, AP]}
  - {title: Corrupted Cityscapes, data: cityscapes_c:val, small: cityscapes_c:val, metrics: [D-ECE, AP]}
rows:
  - name: E-DETR
    experiment: edetr_deformable_cityscapes
    train: [train.steps=4464]
    small: {train: []}
    published: [9.6, 30.5, 9.9, 12.6]
