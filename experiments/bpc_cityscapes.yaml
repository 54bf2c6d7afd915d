description: BPC, a calibration baseline, on Deformable DETR and Cityscapes
base: deformable_cityscapes
model:
  head: {name: bpc}
runtime: {images_per_pass: 2}  # it counts detections within a pass, and Deformable DETR has 2 images a GPU
