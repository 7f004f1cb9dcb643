import signal

# A shell starts background jobs with SIGINT ignored, and every child would inherit that. The tests
# of Ctrl-C need children that can be interrupted.
signal.signal(signal.SIGINT, signal.default_int_handler)
