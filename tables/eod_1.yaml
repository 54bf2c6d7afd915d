title: "EOD, Table 1: open-set detection on VOC and VOC-COCO-20, 40 and 60"
note: >-
  * is a score floor of 0.1, where the others have 0.05. DS is Dropout Sampling. ORE fits on labelled unknown objects.
  Energy is not in the paper.
columns:
  - {title: VOC, data: voc2007:test, small: voc2007:small_test, metrics: [mAP_K]}
  - {title: VOC-COCO-20, data: voc_coco:20, small: voc_coco:small_test, metrics: [WI, AOSE, mAP_K, AP_U]}
  - {title: VOC-COCO-40, data: voc_coco:40, metrics: [WI, AOSE, mAP_K, AP_U]}
  - {title: VOC-COCO-60, data: voc_coco:60, metrics: [WI, AOSE, mAP_K, AP_U]}
rows:
  - name: Faster R-CNN
    experiment: frcnn_voc
    published: [80.10, 18.39, 15118, 58.45, 0.00, 22.74, 23391, 55.26, 0.00, 18.49, 25472, 55.83, 0.00]
  - name: Faster R-CNN*
    experiment: frcnn_voc
    test: [model.postprocess.score_floor=0.1]
    published: [80.01, 18.83, 11941, 57.91, 0.00, 23.24, 18257, 54.77, 0.00, 18.72, 19566, 55.34, 0.00]
  - name: PROSER
    experiment: proser_voc
    published: [79.68, 19.16, 13035, 57.66, 10.92, 24.15, 19831, 54.66, 7.62, 19.64, 21322, 55.20, 3.25]
  - name: ORE
    experiment: ore_voc
    published: [79.80, 18.18, 12811, 58.25, 2.60, 22.40, 19752, 55.30, 1.70, 18.35, 21415, 55.47, 0.53]
  - name: DS
    experiment: frcnn_voc
    test: [model.head.name=dropout]
    published: [80.04, 16.98, 12868, 58.35, 5.13, 20.86, 19775, 55.31, 3.39, 17.22, 21921, 55.77, 1.25]
  - name: Energy
    experiment: frcnn_voc
    test: [model.head.name=energy]
    small:  # chosen on voc_coco:small_val, to give up as much recall as EOD does
      test: [model.head.name=energy, model.head.foreground_threshold=0.032, model.head.background_threshold=0.001]
  - name: OpenDet
    experiment: opendet_voc
    published: [79.23, 11.85, 11737, 57.72, 14.07, 14.58, 17754, 54.50, 10.46, 12.25, 21892, 55.18, 4.32]
  - name: EOD
    experiment: eod_voc
    published: [79.96, 11.57, 8989, 58.97, 16.55, 14.05, 13292, 55.71, 11.53, 12.08, 16914, 56.29, 4.75]
