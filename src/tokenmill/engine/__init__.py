"""Schedules requests, runs their steps on a backend, and turns their tokens into events."""
