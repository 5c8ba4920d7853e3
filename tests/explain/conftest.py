import numpy as np
import pytest

from flashmlp import TabularRegressor


@pytest.fixture(scope="session")
def generate_homes():
    """A function that returns (X, y). The price depends on size, age and town; its noise grows with `risk`."""
    pd = pytest.importorskip("pandas")

    def generate_rows(row_count, seed):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(
            {
                "id": np.arange(row_count),
                "size": rng.uniform(50, 150, row_count),
                "age": rng.uniform(0, 40, row_count),
                "town": rng.choice(["east", "north", "west"], row_count, p=[0.25, 0.5, 0.25]),
                "risk": rng.uniform(0, 1, row_count),
                "noise": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
                "color": rng.choice(["red", "blue"], row_count),
                "sold": pd.to_datetime(1.6e9 + rng.integers(0, 6e7, row_count), unit="s"),
            }
        )
        price = 3 * frame["size"] - 4 * frame["age"] + frame["town"].map({"east": 60, "north": 0, "west": -60})
        return frame, (500 + price + rng.normal(size=row_count) * (2 + 30 * frame["risk"] ** 2)).to_numpy()

    return generate_rows


@pytest.fixture(scope="session")
def price_model(generate_homes):
    return TabularRegressor("fast", random_state=0).fit(*generate_homes(4000, 0))
