"""What the trainers share: the loop, the step and the options."""
