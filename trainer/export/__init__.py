"""The export of a run: its model, and the folder that holds it."""
