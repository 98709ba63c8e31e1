# YOLO-UMS, Table 9: attention modules before the head.
baseline: no attention
seeds: [0, 1, 2]
params:
  model: { name: yolo-ums }
variants:
  no attention: { model: { attention: none } }
  SE: { model: { attention: se } }
  CBAM: { model: { attention: cbam } }
  SimAM: { model: { attention: simam } }
  EMA: { model: { attention: ema } }
  MPCA: { model: { attention: mpca } }
  CPCA: { model: { attention: cpca } }
