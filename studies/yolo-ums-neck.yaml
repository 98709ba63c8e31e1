# YOLO-UMS, Tables 5 and 6: fusion modes and neck blocks. All without CPCA, as the paper's counts show.
baseline: BiFPN, CSPMS
seeds: [0, 1, 2]
params:
  model: { name: yolo-ums, attention: none }
variants:
  BiFPN, CSPMS: {}
  weight fusion: { model: { fusion: weight } }
  adaptive fusion: { model: { fusion: adaptive } }
  concat fusion: { model: { fusion: concat } }
  C2f block: { model: { neck_block: c2f } }
  C3 block: { model: { neck_block: c3 } }
  C3k2 block: { model: { neck_block: c3k2 } }
