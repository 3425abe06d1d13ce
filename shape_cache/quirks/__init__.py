"""What is known of particular models. No model needs an entry: one saves a build, or gives a reason better words."""
