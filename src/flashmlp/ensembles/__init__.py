"""From candidate networks to an ensemble: folds, search, blending, calibration and intervals."""
