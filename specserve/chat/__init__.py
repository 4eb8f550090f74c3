"""Conversations as templates want them, and tool calls and reasoning as models write them."""
