"""Unpacks GGUF weights with one kernel for each type, where a host takes up to twenty.

Each type is a small region of the model that uses it, with a bucket that serves weights of any size.
"""

from .formats import FORMATS
from .unpacking import Packed, unpacked_as_host_does

__all__ = ["FORMATS", "Packed", "unpacked_as_host_does"]
