title: "E-DETR, Table 3: calibration methods on Deformable DETR, trained on Cityscapes"
note: >-
  The rows' names and the last row are unreadable in our text of the paper. The first and third rows have the D-ECE
  that Cal-DETR's authors chart for its baseline and for itself, which leaves the second to BPC.
decimals: 1
shrink: [model.frozen_encoder=true, train.steps=432, "input.train_short_sides=[384]", input.test_short_side=384]
columns:
  - {title: Cityscapes, data: cityscapes:val, small: cityscapes:val, metrics: [D-ECE, AP, AP50]}
  - {title: Foggy Cityscapes, data: foggy_cityscapes:val, small: foggy_cityscapes:val, metrics: [D-ECE, AP, AP50]}
  - title: BDD100K
    data: bdd100k:val@cityscapes
    small: bdd100k:val@cityscapes
    test: [input.aspect_ratio=1.75]  # 896 × 512
    metrics: [D-ECE, AP, AP50]
rows:
  - name: D-DETR
    experiment: deformable_cityscapes
    published: [13.8, 26.8, 49.5, 19.5, 17.3, 29.3, 11.7, 10.2, 21.9]
  - name: BPC
    experiment: bpc_cityscapes
    published: [9.9, 26.8, 48.7, 12.5, 17.7, 30.2, 10.6, 11.0, 23.6]
  - name: Cal-DETR
    experiment: cal_detr_cityscapes
    published: [8.4, 28.4, 51.4, 11.9, 17.6, 29.8, 11.4, 11.1, 23.9]
  - name: E-DETR
    experiment: edetr_deformable_cityscapes
    published: [null, null, null, null, null, null, null, null, null]
