"""SAHI on one panel. It runs in the peers' environment, so it imports nothing of ours.

python sliced.py MODEL PANEL.npy TILE OVERLAP OUT.json
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

model, file, tile, overlap, out = sys.argv[1:]
detector = AutoDetectionModel.from_pretrained(
    model_type="ultralytics", model_path=model, confidence_threshold=0.25, device="cpu"
)
panel, seconds = np.load(file), []
for _ in range(6):
    started = time.perf_counter()
    found = get_sliced_prediction(
        panel,
        detector,
        slice_height=int(tile),
        slice_width=int(tile),
        overlap_height_ratio=int(overlap) / int(tile),
        overlap_width_ratio=int(overlap) / int(tile),
        perform_standard_pred=False,  # a shrunken panel shows no defect
        verbose=0,
    ).object_prediction_list
    seconds.append(time.perf_counter() - started)
rows = [[*map(float, (*d.bbox.to_xyxy(), d.score.value)), int(d.category.id)] for d in found]
Path(out).write_text(json.dumps({"ms": 1000 * np.median(seconds[1:]), "found": rows}))
