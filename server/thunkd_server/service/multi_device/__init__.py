"""Multi-device sessions.

A coordinator in the frontend acts as the session's worker, and drives each device's worker.
"""
