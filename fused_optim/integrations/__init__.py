"""The fronts for other frameworks. Importing one does not import its framework."""
