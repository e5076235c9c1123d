"""Reads the rows of prompt files and Hub data sets, and converts them to chats."""
