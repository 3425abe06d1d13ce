"""Compiled against eager, as measured in real jobs."""
