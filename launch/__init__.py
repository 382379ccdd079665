"""The command line, Ray's start-up and placement, and the demo. Wires the other packages together."""
