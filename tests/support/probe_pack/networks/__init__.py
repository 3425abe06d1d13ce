"""A small version of each network that ComfyUI can load as a diffusion model."""

from . import images, others, videos

NETWORKS = images.NETWORKS | videos.NETWORKS | others.NETWORKS
