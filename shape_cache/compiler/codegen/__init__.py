"""From a graph to a program, with Inductor."""
