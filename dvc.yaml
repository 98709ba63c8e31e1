# docs/architecture.md explains the stages. Each depends on its file in outputs/plan/,
# which holds a digest of the stage's code.
vars:
  - stage: PATH="$PATH:.pcb/bin" pcb stage

stages:
  plan:
    cmd: ${stage} plan
    always_changed: true
    outs:
      - outputs/plan:
          cache: false

  ingest:
    cmd: ${stage} ingest
    deps: [outputs/plan/ingest.json, data]
    outs: [outputs/ingested.json]

  split:
    cmd: ${stage} split
    deps: [outputs/plan/split.json, outputs/ingested.json]
    params: [split]
    outs:
      - outputs/manifest.json
      - splits.json:
          cache: false
          persist: true

  augment:
    cmd: ${stage} augment
    deps: [outputs/plan/augment.json, outputs/manifest.json]
    params: [data, augment, train.recipe]
    outs: [outputs/prepared]

  train:
    cmd: ${stage} train
    deps: [outputs/plan/train.json, outputs/prepared]
    params: [model, train]
    outs: [outputs/trained]

  export:
    cmd: ${stage} export
    deps: [outputs/plan/export.json, outputs/manifest.json, outputs/prepared, outputs/trained]
    params: [export, promote.max_recall_loss]
    outs: [outputs/bundle]

  evaluate:
    cmd: ${stage} evaluate
    deps: [outputs/plan/evaluate.json, outputs/manifest.json, outputs/trained, outputs/bundle]
    params: [evaluate]
    metrics:
      - reports/metrics.json:
          cache: false
    plots: [reports/precision_recall.png]

  # These two act on the registry, which DVC cannot see. They always run, and do nothing twice.
  register:
    cmd: ${stage} register
    always_changed: true
    deps: [outputs/plan/register.json, outputs/bundle, reports/metrics.json]
    params: [registry]
    outs:
      - outputs/registered.json:
          cache: false

  promote:
    cmd: ${stage} promote
    always_changed: true
    deps: [outputs/plan/promote.json, outputs/registered.json]
    params: [promote]
    outs:
      - outputs/decision.json:
          cache: false
