"""What a run leaves behind: its record, its bundles, its count of skips and its summary."""
