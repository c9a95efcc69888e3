"""The kcmp command."""
