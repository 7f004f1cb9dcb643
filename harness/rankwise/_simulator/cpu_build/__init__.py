"""Joins the simulator to the CPU build of torch, by registering a device with its dispatcher."""
