description: EOD with box intervals, on VOC
base: eod_voc
model:
  box_head: {name: nig}
