# docs/architecture.md explains the stages. Each depends on its file in outputs/plan/,
# which holds a digest of the stage's code.
vars:
  - stage: PATH="$PATH:$DVC_ROOT/.pcb/bin" pcb stage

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
    params: [data.reference_pattern]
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
    outs:
      - outputs/analysis.json
      - reports/plots:
          cache: false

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

  report:
    cmd: ${stage} report
    deps: [outputs/plan/report.json, outputs/bundle, outputs/analysis.json, outputs/decision.json]
    outs: [reports/report.html]

plots:
  - reports/plots/loss.json: { x: step, y: loss, title: Training loss }
  - reports/plots/validation.json: { x: step, y: ap, title: Validation AP }
  - reports/plots/precision_recall.json: { x: recall, y: precision, title: Test at IoU 0.5 }
  - reports/plots/escapes.json: { x: false_calls_per_image, y: escape_rate, title: Test escapes }
  - reports/plots/confusion.json: { x: predicted, y: actual, template: confusion, title: Test }
