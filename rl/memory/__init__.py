"""A device's memory: sharing it, lending it, and the plan that the engines follow. It imports nothing but `errors`."""
