title: "EOD, Table 5: auxiliary contrastive learning"
columns:
  - {title: VOC-COCO-20, data: voc_coco:20, small: voc_coco:small_test, metrics: [WI, AOSE, mAP_K, AP_U]}
rows:
  - name: Without
    experiment: eod_voc
    train: [model.head.contrastive=null]
    small: {test: [model.head.foreground_threshold=0.092]}  # chosen on voc_coco:small_val, as in eod_3
    published: [12.15, 10515, 58.84, 15.97]
  - name: With
    experiment: eod_voc
    published: [11.57, 8989, 58.97, 16.55]
