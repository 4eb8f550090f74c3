"""The OpenAI API: each route's request and response."""
