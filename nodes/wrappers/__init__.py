"""What each Compile node makes of its input, so that its calls go through the engine."""
