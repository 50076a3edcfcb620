"""Decides what happens next. Pure: events and the time go in, tasks come out."""
