data:
  reference: auto # auto: use golden references if the data has them; none: never
  reference_pattern: null # if the usual names fail: such as ['(\d+)_[^/]*$', 'good/\1.png']
  encoding: utf-8 # of label files that declare none, and of a zip file's names: such as gbk
  bit_depth: auto # of the camera behind 16-bit files, from 8 to 16; auto finds it from all the data
  scale: auto # resize factor, in training and prediction; auto follows the box sizes

split:
  validation: 0.1 # fraction of the images that choose weights, thresholds and the champion
  test: 0.1 # fraction that is only reported on
  keep_own: true # keep the splits that the data set brings
  board_pattern: null # finds the board in a file's path, such as '(\d+)_[^/]*$'
  seed: 0 # another seed or fraction draws a new split

augment:
  style: auto # fast, yolo-ums or yolo-dhgc; auto follows the recipe and the model
  copies: auto # augmented copies of each training image; auto tops up a small set
  recapture: 0.3 # fraction of the pairs made to differ in light, focus and noise, as two photos do
  paint: 0 # tiles of each training image that get painted defects too; see docs/new-board.md
  paint_classes: auto # which to paint, as what: such as { crack: open }; auto goes by their names
  copper: auto # if the painter cannot tell: dark, bright, or its colour/the substrate's
  seed: 0 # of the copies and the painting

model:
  name: yolo-ums # or pcb-lite, yolo-dhgc, yolo-dhgc-slim, yolo11n, yolov5s; ablations: docs/papers.md

train:
  recipe: fast # fast: crops around the defects; paper: whole images at 640, as published
  init: null # fine-tune from a registered version: champion, 3 or models:/NAME/3
  steps: auto # updates of the weights; auto is 2200, 12000 for pcb-lite, 1700 in the paper recipe
  epochs: null # if set, replaces steps
  minutes: null # if set, replaces both: as many steps as fit into this time on your workers
  batch: auto # crops a step, over all workers; on a GPU, auto grows with the data
  crop: auto # their side in pixels, a multiple of 32; auto follows the box sizes
  learning_rate: auto # Muon's, or SGD's in the paper recipe; auto follows the model and init
  plain_share: auto # last fraction of the steps, without zooms and flips; auto is 0.4, or 3000 steps
  seed: 0 # of the first weights and the order of the crops
  validations: auto # how often to score the weights; the best are kept
  patience: null # if set, stop after this many validations in a row below the best
  workers: 1 # above 1: DDP, one GPU each, or the cores shared out
  min_workers: 1 # on a cluster that loses nodes, go on with as few as this
  checkpoint_seconds: 120 # the most work that a crash can cost
  compile: auto # torch.compile on a GPU; auto if the run is long enough to gain by it

anomaly: # a check that learns from good images alone; see docs/anomalies.md
  use: auto # beside the detector, or alone; auto is alone if there is no labelled defect to train on
  size: auto # the images' long side in pixels, up to 1024; auto is 256 to 512, by size and number
  false_alarms: 0.05 # fraction of the good images that it may send to review; it sets the threshold
  backbone: timm/resnet18.tv_in1k # a ResNet-18 on Hugging Face, or a folder with model.safetensors

export:
  escape_budget: 0.02 # fraction of the defects that may stay unmarked; it sets the thresholds
  formats: [openvino, int8] # besides safetensors and ONNX; they need OpenVINO installed
  good_classes: auto # a list of the classes that are no defect; auto takes those such as good and ok
  partial_views: false # true if the camera sees only a part of the reference, on purpose
  find_unknown: true # with references: box each difference beyond what the training images show

evaluate:
  sizes: coco # tinyperson adds that benchmark's size bins and IoU 0.25
  deeppcb: auto # true adds DeepPCB's own score; auto if the labels are in its format

registry:
  name: pcb-defects # the model in MLflow: models:/pcb-defects@champion

promote:
  # Limits on validation that stop a useless model, also the first one.
  max_escapes: 0.3 # fraction of the defects that no box marks, and of the bad boards that pass
  max_class_escapes: 0.5 # the same of any one class
  max_false_rejects: 0.5 # fraction of the good boards that are rejected or sent to review
  max_false_calls: 5 # an image
  min_ap50: 0.3 # from 0 to 1
  # Against the champion.
  min_images: 5 # with a defect, that neither has trained on; with fewer, evidence is too little
  keep_runtimes: true # false lets a promotion take away a runtime, such as int8
  min_gain: 0.0 # smallest gain in validation AP over the champion
  confidence: 0.8 # fraction of resamples that must show that gain or a loss; also for the limits
  max_class_drop: 0.03 # of any one class's AP
  max_recall_loss: 0.005 # beyond both the budget and the champion; also what int8 may lose
  max_false_call_rise: 0.05 # an image, at equal escapes
  max_slowdown: 2 # times the champion's latency
  max_milliseconds: null # if set, the most latency for an image on one core
