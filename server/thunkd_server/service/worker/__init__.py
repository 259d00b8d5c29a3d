"""The worker process of one device. It owns the buffers and executables of every session on that device."""
