"""What is known of particular ComfyUI models."""
