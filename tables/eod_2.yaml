title: "EOD, Table 2: open-set detection on VOC-COCO-2500, 5000 and 20000"
note: >-
  * is a score floor of 0.1, where the others have 0.05. DS is Dropout Sampling. ORE fits on labelled unknown objects.
  Energy is not in the paper.
columns:
  - {title: VOC-COCO-2500, data: voc_coco:2500, small: voc_coco:small_test, metrics: [WI, AOSE, mAP_K, AP_U]}
  - {title: VOC-COCO-5000, data: voc_coco:5000, metrics: [WI, AOSE, mAP_K, AP_U]}
  - {title: VOC-COCO-20000, data: voc_coco:20000, metrics: [WI, AOSE, mAP_K, AP_U]}
rows:
  - name: Faster R-CNN
    experiment: frcnn_voc
    published: [9.25, 6015, 77.97, 0.00, 16.14, 12409, 74.52, 0.00, 32.89, 48618, 63.92, 0.00]
  - name: Faster R-CNN*
    experiment: frcnn_voc
    test: [model.postprocess.score_floor=0.1]
    published: [9.01, 4599, 77.66, 0.00, 16.00, 9477, 74.17, 0.00, 33.11, 37012, 63.80, 0.00]
  - name: PROSER
    experiment: proser_voc
    published: [9.32, 5105, 77.35, 7.48, 16.65, 10601, 73.55, 8.88, 34.60, 41569, 63.09, 11.15]
  - name: ORE
    experiment: ore_voc
    published: [8.39, 4945, 77.84, 1.75, 15.36, 10568, 74.34, 1.81, 32.40, 40865, 64.59, 2.14]
  - name: DS
    experiment: frcnn_voc
    test: [model.head.name=dropout]
    published: [8.30, 4862, 77.78, 2.89, 15.43, 10136, 73.67, 4.11, 31.79, 39388, 63.12, 5.64]
  - name: Energy
    experiment: frcnn_voc
    test: [model.head.name=energy]
    small:  # chosen on voc_coco:small_val, to give up as much recall as EOD does
      test: [model.head.name=energy, model.head.foreground_threshold=0.032, model.head.background_threshold=0.001]
  - name: OpenDet
    experiment: opendet_voc
    published: [6.10, 4233, 77.38, 8.91, 11.10, 8735, 73.86, 12.03, 24.28, 34111, 63.43, 16.54]
  - name: EOD
    experiment: eod_voc
    published: [6.10, 3547, 77.44, 11.50, 10.81, 7357, 74.38, 14.06, 23.06, 28653, 64.29, 16.76]
