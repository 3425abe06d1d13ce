"""Runs a small version of each of ComfyUI's networks under the Compile node, and tells how much of it is compiled."""
