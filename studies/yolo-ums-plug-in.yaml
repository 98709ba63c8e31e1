# YOLO-UMS, Table 7: UMSFPN in place of YOLOv5n's neck.
baseline: YOLOv5n
seeds: [0, 1, 2]
params:
  model: { name: yolov5s, backbone: yolov5n }
variants:
  YOLOv5n: {}
  with UMSFPN: { model: { umsfpn: true } }
