title: "E-DETR, Table 4: its parts, added one by one to Deformable DETR"
note: The full recipes train for 12 epochs. The small ones are on DETR, whose decoder a CPU can train.
decimals: 1
columns:
  - {title: Cityscapes, data: cityscapes:val, trained_on: cityscapes, train: [train.steps=4464], metrics: [D-ECE, AP]}
  - title: Cityscapes to BDD100K
    data: bdd100k:val@cityscapes
    trained_on: cityscapes
    train: [train.steps=4464]
    test: [input.aspect_ratio=1.75]  # 896 × 512
    metrics: [D-ECE, AP]
  - title: KITTI
    data: kitti:val
    small: kitti:small_test
    trained_on: kitti
    train: [train.steps=5568]
    metrics: [D-ECE, AP]
  - title: KITTI to BDD100K cars
    data: bdd100k:val@cars
    trained_on: kitti
    train: [train.steps=5568]
    test: [input.aspect_ratio=1.75, input.test_short_side=512]  # 896 × 512
    metrics: [D-ECE, AP]
rows:
  - name: Baseline
    experiment: {cityscapes: deformable_cityscapes, kitti: deformable_kitti}
    small: {experiment: detr_kitti_small}
    published: [16.3, 21.7, 12.6, 6.4, 11.4, 31.2, 13.7, 21.4]
  - name: + Standard EDL
    experiment: {cityscapes: edetr_deformable_cityscapes, kitti: edetr_deformable_kitti}
    train: [model.head.iou_aware=false, model.head.self_calibration=false, model.matcher.uncertainty_aware=false]
    small: {experiment: edetr_kitti_small}
    published: [78.3, 2.4, 83.6, 0.8, 82.6, 11.4, 23.7, 4.2]
  - name: + IoU-aware weights
    experiment: {cityscapes: edetr_deformable_cityscapes, kitti: edetr_deformable_kitti}
    train: [model.head.self_calibration=false, model.matcher.uncertainty_aware=false]
    small: {experiment: edetr_kitti_small}
    published: [13.6, 27.4, 14.2, 10.6, 9.6, 38.3, 10.4, 23.4]
  - name: + Self-calibration
    experiment: {cityscapes: edetr_deformable_cityscapes, kitti: edetr_deformable_kitti}
    train: [model.matcher.uncertainty_aware=false]
    small: {experiment: edetr_kitti_small}
    published: [9.6, 30.5, 11.7, 14.3, 4.9, 43.2, 5.3, 26.9]
  - name: + Uncertainty-aware matching
    experiment: {cityscapes: edetr_deformable_cityscapes, kitti: edetr_deformable_kitti}
    small: {experiment: edetr_kitti_small}
    published: [9.5, 30.9, 11.7, 14.4, 4.9, 43.1, 5.2, 27.1]
