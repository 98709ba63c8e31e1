"""Feature pyramids. Each returns maps at strides 8, 16 and 32."""
