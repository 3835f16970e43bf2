"""Estimators in files: one safetensors file each, with no pickle. docs/saving.md describes the format."""

from ts_ppl.storage.files import load, save

__all__ = ["load", "save"]
