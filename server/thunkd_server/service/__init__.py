"""The gRPC frontend, and its compile and device worker processes."""
