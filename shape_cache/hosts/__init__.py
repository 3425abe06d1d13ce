"""The hosts that call the library themselves: plain PyTorch (`handle`) and diffusers."""
