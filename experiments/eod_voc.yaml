description: EOD by the paper's recipe, on VOC
base: frcnn_voc
model:
  head: {name: dirichlet}
