"""A gated daily retrain that predicts late arrivals from the 2013 New York flights."""
