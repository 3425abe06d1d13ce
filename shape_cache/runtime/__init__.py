"""What happens during a job. Start at `engine` for a job, and at `dispatch` for one call of a block."""
