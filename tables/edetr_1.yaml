title: "E-DETR, Table 1: KITTI"
note: D-DETR is Deformable DETR. AP is the devkit's R40. Unavailable cells are unreadable in our text of the paper.
decimals: 1
shrink: [model.frozen_encoder=true, train.steps=432, "input.train_short_sides=[384]", data.train=kitti:small_train,
         train.ema_decay=null]  # so short a run would leave RT-DETR's average near its start
columns:
  - title: KITTI
    data: kitti:val
    small: kitti:small_test
    metrics: [Car/easy, Car/moderate, Car/hard, Pedestrian/easy, Pedestrian/moderate, Pedestrian/hard,
              Cyclist/easy, Cyclist/moderate, Cyclist/hard, D-ECE]
rows:
  - name: CenterNet
    published: [null, null, null, null, null, null, null, null, null, null]
  - name: DETR
    experiment: detr_kitti
    published: [null, null, null, null, null, null, null, null, null, null]
  - name: D-DETR
    experiment: deformable_kitti
    published: [93.6, 84.2, 77.4, 70.0, 60.2, 54.0, 66.0, 47.4, 44.8, null]
  - name: RT-DETR
    experiment: rt_kitti
    published: [95.9, 92.6, 88.3, 84.9, 77.5, 71.7, 82.5, 65.3, 62.5, 8.3]
  - name: EvCenterNet
    published: [96.1, 88.0, 86.5, 74.9, 66.0, 58.0, 82.1, 63.4, 58.1, 4.5]
  - name: DETR (+EDL)
    experiment: edetr_kitti
    published: [94.3, 84.0, 77.3, 78.0, 69.5, 63.0, 66.5, 50.3, 48.4, 7.9]
  - name: D-DETR (+EDL)
    experiment: edetr_deformable_kitti
    published: [95.8, 85.1, 79.2, 76.5, 65.3, 58.5, 68.9, 52.0, 47.2, 4.6]
  - name: RT-DETR (+EDL)
    experiment: edetr_rt_kitti
    published: [97.0, 93.9, 89.8, 88.1, 80.4, 74.0, 85.3, 68.3, 65.8, 2.7]
