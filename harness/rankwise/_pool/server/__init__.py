"""The server: BuildGrid, and the programs that it stands on."""
