"""The file layouts in which drafters are stored, served and published."""
