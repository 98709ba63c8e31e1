"""Feature extractors. Each returns maps at strides 4, 8, 16 and, except for pcb-lite's, 32."""
