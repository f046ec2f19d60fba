"""`treadle verify EXPORT`: an export, in the program that will run it, against treadle's own model."""
