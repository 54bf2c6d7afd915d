title: "EOD, Table 6: background uncertainty"
columns:
  - {title: VOC-COCO-20, data: voc_coco:20, small: voc_coco:small_test, metrics: [WI, AOSE, mAP_K, AP_U]}
rows:
  - name: Foreground only
    experiment: eod_voc
    test: [model.head.background_threshold=1]
    published: [11.57, 8989, 58.97, 12.68]
  - name: Background too, same threshold
    experiment: eod_voc
    test: [model.head.background_threshold=0.02]
    small: {test: [model.head.background_threshold=0.08]}
    published: [11.57, 8989, 58.97, 14.40]
  - name: Background too, lower threshold
    experiment: eod_voc
    published: [11.57, 8989, 58.97, 16.55]
