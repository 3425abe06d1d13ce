"""What this process knows of each model and region. It outlives jobs, and holds no module and no weight."""
