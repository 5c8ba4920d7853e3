import numpy as np

from flashmlp.tables import find_leaks, infer_schema, infer_target, read_table


def find_leaking_names(y, **columns):
    table, task = read_table(columns), infer_target(read_table(y))
    return set(find_leaks(infer_schema(table), table, task, task.encode(read_table(y))))


def test_leaks_are_found_and_strong_features_are_not():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 600))
    y = a + b
    assert find_leaking_names(y, a=a, b=b, noise=noise) == {"a", "b"}
    assert find_leaking_names(y, cubed=y**3, strong=y + 0.1 * noise) == {"cubed"}
    label = np.sort(y) > 0
    keys = [f"k{n}" for n in np.random.default_rng(1).integers(0, 400, 600)]
    names = find_leaking_names(
        label,
        renamed=np.where(label, "u", "v"),
        score=np.sort(y),
        strong=np.sort(y) + 0.2 * noise,
        keys=keys,
    )
    assert names == {"renamed", "score"}
