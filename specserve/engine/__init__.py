"""Requests in, tokens out: schedule, draft, verify, commit."""
