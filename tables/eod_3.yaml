title: "EOD, Table 3: evidential losses"
columns:
  - {title: VOC-COCO-20, data: voc_coco:20, small: voc_coco:small_test, metrics: [WI, AOSE, mAP_K, AP_U]}
# Small rows have thresholds chosen on voc_coco:small_val, as each loss puts u on a scale of its own.
rows:
  - name: Cross-entropy risk
    experiment: eod_voc
    train: ["model.head.mse_ramp=[1,1]"]
    small: {test: [model.head.foreground_threshold=0.049, model.head.background_threshold=0.001]}
    published: [15.14, 14157, 48.72, 3.64]
  - name: Squared-error risk
    experiment: eod_voc
    train: ["model.head.mse_ramp=[0,0]"]
    small: {test: [model.head.foreground_threshold=0.13]}
    published: [11.36, 13064, 57.88, 15.57]
  - name: Hybrid
    experiment: eod_voc
    published: [11.57, 8989, 58.97, 16.55]
