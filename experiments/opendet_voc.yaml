description: OpenDet on VOC, by its authors' recipe
base: frcnn_voc
model:
  head: {name: opendet}
train: {steps: 32000, warmup: 0.003125}
runtime: {images_per_pass: 2}  # it mines RoIs within a pass, and its authors had 2 images a GPU
