"""Finds a logged request inside its wrapper, and adapts each API's form to that of OpenAI's chat API."""
