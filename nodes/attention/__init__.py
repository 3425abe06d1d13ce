"""ComfyUI's attention, which a graph leaves to live code."""
