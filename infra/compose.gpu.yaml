# Goes after compose.yaml. Keep to one worker: a second would offer Ray the same GPUs again.
services:
  worker:
    cpus: ${WORKER_CPUS:-0}  # no limit
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
