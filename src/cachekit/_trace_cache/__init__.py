"""Reuses a trace: the guards say when that is valid, and the manifests store it."""
