"""Races the ops against the floor and the installed peers. docs/speed.md gives the method."""
