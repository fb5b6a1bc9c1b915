"""Fills a cache ahead of time. This module must not import JAX before the user's module does."""
