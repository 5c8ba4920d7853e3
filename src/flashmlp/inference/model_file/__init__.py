"""The stored form of fitted models, in model files and pickles. docs/model-file.md describes it."""
