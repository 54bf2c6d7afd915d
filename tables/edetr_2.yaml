title: "E-DETR, Table 2: trained on KITTI, tested on BDD100K and nuImages"
note: D-DETR is Deformable DETR. The paper does not say which nuImages it used; ours are the front camera's.
decimals: 1
shrink: [model.frozen_encoder=true, train.steps=432, "input.train_short_sides=[384]", data.train=kitti:small_train,
         train.ema_decay=null]  # so short a run would leave RT-DETR's average near its start
columns:
  - title: BDD100K
    data: bdd100k:val@kitti
    small: bdd100k:val@kitti
    test: [input.aspect_ratio=1.75, input.test_short_side=512]  # 896 × 512
    metrics: [AP50/Car, AP50/Pedestrian]
  - title: nuImages
    data: nuimages:val-front@kitti
    small: nuimages:val-front@kitti
    test: [input.aspect_ratio=1.75, input.test_short_side=512]  # 896 × 512
    metrics: [AP50/Car, AP50/Pedestrian]
rows:
  - {name: CenterNet, published: [30.8, 19.2, 44.3, 23.7]}
  - {name: DETR, experiment: detr_kitti, published: [8.0, 3.1, 12.3, 4.2]}
  - {name: D-DETR, experiment: deformable_kitti, published: [31.6, 23.1, 40.6, 23.4]}
  - {name: RT-DETR, experiment: rt_kitti, published: [41.6, 30.9, 48.7, 30.5]}
  - {name: EvCenterNet, published: [33.4, 23.3, 46.5, 26.3]}
  - {name: DETR (+EDL), experiment: edetr_kitti, published: [35.7, 17.9, 44.8, 24.6]}
  - {name: D-DETR (+EDL), experiment: edetr_deformable_kitti, published: [37.2, 28.6, 47.3, 27.9]}
  - {name: RT-DETR (+EDL), experiment: edetr_rt_kitti, published: [43.6, 36.0, 54.2, 38.2]}
