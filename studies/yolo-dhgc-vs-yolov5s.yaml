# YOLO-DHGC against its baseline, at equal steps: a budget that two CPU cores can afford.
baseline: YOLOv5s
seeds: [0, 1]
params:
  train: { steps: 300 }
variants:
  YOLOv5s: { model: { name: yolov5s } }
  YOLO-DHGC: { model: { name: yolo-dhgc } }
