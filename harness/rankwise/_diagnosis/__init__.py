"""Pure functions from events to a verdict. No processes, no clocks."""
