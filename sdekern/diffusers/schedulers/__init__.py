"""Subclasses of the diffusers schedulers whose step is one kernel launch."""
