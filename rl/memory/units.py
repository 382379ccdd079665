"""Sizes in bytes."""

MIB = 1 << 20
GIB = 1 << 30
BF16_BYTES = 2
FP32_BYTES = 4
