"""Defaults that the Python API and the command line share."""

from typing import Literal

Precision = Literal["auto", "fp32", "bf16"]

METHOD = "whitened-cosine"
BACKBONE = "vit_base_patch16_224.augreg_in21k"
SEED = 1993
MAX_SIZE = 2048  # pixels along a side of a net's input
FALSE_REJECTIONS = 0.05
