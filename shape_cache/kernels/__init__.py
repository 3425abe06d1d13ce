"""Torch code that is written so that Inductor makes one good kernel of it."""
