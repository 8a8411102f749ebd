"""The implementation of `scripts/check-gpu`. Its main process never loads the GPU's driver."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
