"""The performance model: what a GPU kernel or library call should take, where nothing has been measured."""
