"""The one loop that owns deadlines, cancellation and clean-up, for every kind of base."""
