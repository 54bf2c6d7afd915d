title: "E-DETR, Table 8: trained on Sim10K's cars, tested on BDD100K's"
note: Deformable DETR, 12 epochs. Our text of the paper calls the first row BCH; its one other baseline is BPC.
decimals: 1
shrink: [model.frozen_encoder=true, train.steps=432, "input.train_short_sides=[384]", input.test_short_side=384]
columns:
  - {title: Sim10K, data: sim10k:last1k@cars, small: sim10k:last1k@cars, metrics: [D-ECE, AP]}
  - title: BDD100K
    data: bdd100k:val@cars
    small: bdd100k:val@cars
    test: [input.aspect_ratio=1.75]  # 896 × 512
    metrics: [D-ECE, AP]
rows:
  - name: BPC
    experiment: deformable_sim10k
    train: [model.head.name=bpc, runtime.images_per_pass=2]
    published: [6.1, 65.4, 6.3, 23.4]
  - name: Cal-DETR
    experiment: deformable_sim10k
    train: [model.head.name=cal_detr, runtime.images_per_pass=2]
    published: [6.2, 65.9, 6.3, 23.8]
  - {name: E-DETR, experiment: edetr_deformable_sim10k, published: [7.4, 61.3, 7.2, 20.6]}
