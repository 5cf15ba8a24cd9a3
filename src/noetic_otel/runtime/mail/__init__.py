"""The messages that channels hold, sends from outside the run, and their warnings."""
