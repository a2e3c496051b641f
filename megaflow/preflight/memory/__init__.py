"""Estimate what devices and hosts will hold, and choose the settings under which that fits."""
