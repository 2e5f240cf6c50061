"""The reference pipeline, the demo, and the starter for `init`."""
