"""Fits a plan to one model, so that few network calls approximate an accurate run."""

from .api import calibrate
