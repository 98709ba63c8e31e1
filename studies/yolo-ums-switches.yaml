# YOLO-UMS, Table 4. A is RG-ELAN, B is AIFI, C is UMSFPN, D is CPCA.
baseline: YOLO11n
seeds: [0, 1, 2]
variants:
  YOLO11n: { model: { name: yolo11n } }
  A: { model: { name: yolo11n, rg_elan: true } }
  B: { model: { name: yolo11n, aifi: true } }
  C: { model: { name: yolo11n, umsfpn: true } }
  A+B: { model: { name: yolo11n, rg_elan: true, aifi: true } }
  A+C: { model: { name: yolo11n, rg_elan: true, umsfpn: true } }
  A+B+C: { model: { name: yolo-ums, attention: none } }
  A+B+C+D: { model: { name: yolo-ums } }
