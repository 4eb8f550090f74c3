"""Measures a server or the in-process engine on a workload."""
