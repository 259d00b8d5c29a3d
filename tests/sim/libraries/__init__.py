"""Fakes of NVIDIA's libraries. Each module here has a `library`, which `install` loads."""
