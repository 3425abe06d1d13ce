"""A model's blocks: finding them, and showing a call of one to a graph. `host` says what differs between hosts."""
