description: Cal-DETR, a calibration baseline, on Deformable DETR and Cityscapes
base: deformable_cityscapes
model:
  head: {name: cal_detr}
runtime: {images_per_pass: 2}  # it mixes logits within a pass, and Deformable DETR has 2 images a GPU
