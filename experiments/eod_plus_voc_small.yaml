description: EOD with a backbone discriminant, better-ranked unknowns and box intervals, at a size that trains on a CPU
base: frcnn_voc_small
model:
  head: {name: prototype, least_likeness: -1, novelty_power: 0.5}
  box_head: {name: nig}
  discriminant: {}
  postprocess: {objectness_power: 0.25, weigh_neighbours: true}
