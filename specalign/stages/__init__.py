"""The command line: read the config, call the layers below, write to the run folder."""
