"""A rank's log of its communication, and the shared memory that carries it to the supervisor."""
