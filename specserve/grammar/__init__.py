"""Replies of a fixed form: grammars for llguidance, and the tokens that they allow."""
