# YOLO-UMS against its baseline, at equal steps.
baseline: YOLO11n
seeds: [0, 1, 2]
params:
  train: { steps: 800 }
variants:
  YOLO11n: { model: { name: yolo11n } }
  YOLO-UMS: { model: { name: yolo-ums } }
