"""Backbones from timm, and the one ViT forward."""
