"""What observe mode has seen, and the settings that would fit it."""
