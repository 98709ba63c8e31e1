"""Runs a peer's command with torch on every core; by itself, Ultralytics leaves one idle.

python all_cores.py SCRIPT ARGUMENT...
"""

import os
import runpy
import sys

import torch

torch.set_num_threads(len(os.sched_getaffinity(0)))
torch.set_num_threads = lambda nthreads: None
sys.argv = sys.argv[1:]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
