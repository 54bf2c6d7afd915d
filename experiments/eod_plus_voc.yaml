description: EOD with a backbone discriminant, better-ranked unknowns and box intervals, on VOC
base: frcnn_voc
model:
  head: {name: prototype, least_likeness: -1, novelty_power: 0.5}
  box_head: {name: nig}
  discriminant: {}
  postprocess: {objectness_power: 0.25, weigh_neighbours: true}
