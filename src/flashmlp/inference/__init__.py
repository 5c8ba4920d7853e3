"""Fitted models: all that is needed to predict, without scikit-learn or any training state."""
