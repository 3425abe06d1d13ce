"""What lives in ComfyUI's server: the engine, its place in the queue, and the routes."""
