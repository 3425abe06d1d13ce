"""Whether this machine can build and store, and what to do if it cannot."""
