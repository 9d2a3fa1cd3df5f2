"""Keeps the launches and farms of one job off each other's cores and GPUs."""
