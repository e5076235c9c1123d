"""The one loop that trains every drafter."""
