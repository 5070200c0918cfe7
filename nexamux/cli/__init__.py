"""The `nexamuxd` and `nexamux` commands."""
