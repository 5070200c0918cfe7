"""What a device must do, and the two that do it."""
