"""From an untidy CSV to a scored, explained and saved model. Writes its files to the current directory."""

import csv
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from flashmlp import TabularRegressor, load

rng = np.random.default_rng(0)


def write_homes(path: str, row_count: int) -> None:
    """Prices are 3,000 a square metre, plus 100,000 in Zürich, with noise of standard deviation 15,000."""
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Listing ID", "Area (m²)", "town", "sold", "price"])
        for row_index in range(row_count):
            area, town = rng.uniform(30, 200), rng.choice(["Bern", "Chur", "Zürich", "Zürich "])
            price = 3000 * area + 100_000 * town.startswith("Z") + rng.normal(0, 15_000)
            sale_date = date(2022, 1, 1) + timedelta(days=int(rng.integers(1000)))
            area_cell = f"{area:.1f}" if row_index % 50 else "n/a"
            writer.writerow(
                [1000 + row_index, area_cell, town, f"{sale_date:%d/%m/%Y}", f"${price:,.0f}" if row_index % 70 else ""]
            )


write_homes("homes.csv", 1000)
write_homes("later.csv", 300)

TabularRegressor("fast", random_state=0).fit("homes.csv", "price").save("homes.flashmlp")
model = load("homes.flashmlp")
for column in model.model_.schema.inputs:
    print(f"{column.name}: {column.description}")

score, importances = model.score("later.csv", "price"), model.importance("later.csv", "price")
print(f"R² on later sales: {score:.3f}")
print("Decrease in R² when permuted:", {name: round(decrease, 3) for name, decrease in importances.items()})

home = {"Area (m²)": 100, "town": "Chur", "sold": "2024-05-01"}
(price,), ((low,), (high,)) = model.predict(home), model.predict_interval(home, coverage=0.9)
print(f"100 m² in Chur: {price:,.0f}, with a 90% interval from {low:,.0f} to {high:,.0f}")

contributions = model.contributions(home)
contributions_by_column = dict(zip(contributions.inputs, contributions.values[0, 0], strict=True))
print(
    f"Relative to the median home at {contributions.baseline[0]:,.0f}:",
    {name: round(contribution) for name, contribution in contributions_by_column.items()},
)

model.report("homes.html", "later.csv", "price")
