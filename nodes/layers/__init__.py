"""ComfyUI's layers, and the ways in which it keeps their weights."""
