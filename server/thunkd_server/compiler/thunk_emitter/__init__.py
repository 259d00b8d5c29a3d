"""From a scheduled module with assigned buffers to thunks."""
