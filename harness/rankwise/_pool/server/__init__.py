"""A pool's server: BuildGrid, with the PostgreSQL and the blob store that it needs."""
