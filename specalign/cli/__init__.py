"""The command line. Only this package imports Hydra. The text of --help is in conf/hydra/help/."""
