"""Estimators in files: one safetensors file each, with no pickle. docs/saving.md describes the format."""
