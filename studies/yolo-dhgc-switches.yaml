# YOLO-DHGC, Tables 13 and 14.
baseline: I YOLOv5s
seeds: [0, 1, 2]
variants:
  I YOLOv5s: { model: { name: yolov5s } }
  II DenseHRNet: { model: { name: yolov5s, backbone: dense-hrnet } }
  III edge stream: { model: { name: yolov5s, edge_stream: true } }
  IV YOLO-DHGC: { model: { name: yolo-dhgc } }
