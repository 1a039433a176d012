"""Saving, identifying and migrating programs. docs/calibration.md has the file format."""
