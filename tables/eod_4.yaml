title: "EOD, Table 4: regularisers"
columns:
  - {title: VOC-COCO-20, data: voc_coco:20, small: voc_coco:small_test, metrics: [WI, AOSE, mAP_K, AP_U]}
# Small rows have thresholds chosen on voc_coco:small_val, as each loss puts u on a scale of its own.
rows:
  - name: No regulariser
    experiment: eod_voc
    train: [model.head.kl_weight=0]
    small: {test: [model.head.foreground_threshold=0.0064, model.head.background_threshold=0.0001]}
    published: [12.58, 11072, 58.45, 14.55]
  - name: Sensoy's
    experiment: eod_voc
    train: [model.head.kl_threshold=null]
    small: {test: [model.head.foreground_threshold=0.79]}
    published: [13.79, 14999, 56.90, 15.49]
  - name: Weak
    experiment: eod_voc
    published: [11.57, 8989, 58.97, 16.55]
