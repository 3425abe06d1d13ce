"""Changes to a traced graph that give ComfyUI's blocks fewer or faster kernels."""
