"""Tests that are parametrized by every registered activation, loss and optimizer."""

import pickle

import numpy as np
import pytest
from oracles import assert_gradients, assert_jacobian, copy_weights, create_problem, perturb_weights, predict_outputs

from flashmlp import Network, load, output, unit
from flashmlp.formulas.activations import ACTIVATIONS
from flashmlp.formulas.losses import LOSSES
from flashmlp.formulas.optimizers import ACCUMULATE_RULE, UPDATE_RULES

OPTIMIZER_NAMES = [name for name in UPDATE_RULES if name != ACCUMULATE_RULE]  # That rule updates no parameter.
ACTIVATION_CASES = {name: name for name in ACTIVATIONS} | {
    "maxout-3": unit("maxout", pieces=3),
    "leaky_relu-0.3": unit("leaky_relu", slope=0.3),
    "elu-2": unit("elu", alpha=2),
    "sine-3": unit("sine", frequency=3),
    "parametric": unit("selu", parametric=True),
    "custom": lambda z: z / (1 + abs(z)),
}
LOSS_CASES = {name: name for name in LOSSES} | {
    "quantile-0.9": output("quantile", quantile=0.9),
    "huber-0.3": output("huber", delta=0.3),
    "mixture-1": output("mixture", components=1),
    "custom": lambda prediction, y: np.log1p((prediction - y) ** 2),
}
CASES = {
    **{f"activation {name}": {"activation": value} for name, value in ACTIVATION_CASES.items()},
    **{f"loss {name}": {"loss": value} for name, value in LOSS_CASES.items()},
    **{f"optimizer {name}": {"optimizer": name} for name in OPTIMIZER_NAMES},
}
parametrize_by_case = pytest.mark.parametrize("case", CASES)


def create_network_and_data(case, **options):
    defaults = {"activation": "tanh", "epochs": 3, "batch_size": 12, "learning_rate": 0.05, "random_state": 0}
    network = Network([5], **defaults | CASES[case] | options).build(3, 2)
    x, y = create_problem(network.loss)
    return perturb_weights(network, x, y), x, y


@parametrize_by_case
@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_derivatives_match_finite_differences(case, device):
    network, x, y = create_network_and_data(case, device=device)
    assert_gradients(network, x, y)
    assert_jacobian(network, x)


@parametrize_by_case
def test_training_matches_reference_backend(case):
    (compiled, x, y), (reference, *_) = create_network_and_data(case), create_network_and_data(case, device="numpy")
    initial_objective = compiled.objective(x, y)
    assert compiled.fit(x, y).objective(x, y) < initial_objective
    np.testing.assert_allclose(compiled.loss_curve_, reference.fit(x, y).loss_curve_, rtol=1e-9)
    np.testing.assert_allclose(compiled.weights.flat, reference.weights.flat, atol=1e-8)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("optimizer")])
@pytest.mark.parametrize(("device", "precision"), [("cpu", "float32"), ("cpu", "float64"), ("numpy", "float32")])
def test_logits_of_ten_thousand_stay_finite(case, device, precision):
    network, x, y = create_network_and_data(case, device=device, precision=precision)
    bias = network.weights["dense1.bias" if case.startswith("activation") else "output.bias"]
    for signs in ([1], [-1], [1, -1], [-1, 1]):
        bias[...] = 1e4 * np.resize(signs, bias.shape)
        results = [network.objective(x, y), predict_outputs(network, x), *network.gradients(x, y).values()]
        assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
@pytest.mark.parametrize("magnitude", [0, 1e4])
def test_weights_stay_finite_for_zero_and_huge_gradients(name, magnitude):
    network = Network([], "absolute_error", optimizer=name, epochs=5, precision="float32")
    assert np.isfinite(network.fit(np.full((4, 2), magnitude), np.zeros(4)).weights.flat).all()


@parametrize_by_case
def test_save_and_pickle_round_trip(case, tmp_path):
    network, x, y = create_network_and_data(case)
    network.fit(x, y).save(tmp_path / "model")
    for restored in (load(tmp_path / "model"), pickle.loads(pickle.dumps(network))):
        np.testing.assert_array_equal(predict_outputs(restored, x), predict_outputs(network, x))
        assert restored.objective(x, y) == network.objective(x, y)
        assert len(restored.partial_fit(x, y).loss_curve_) == len(network.loss_curve_) + 1


def test_cases_give_distinct_objectives():
    defaults = {"activation tanh", "loss squared_error", "optimizer adam"}
    aliases = {"activation sigmoid"}
    cases_by_objective = {}
    for case in sorted(CASES.keys() - defaults - aliases | {"activation tanh"}):
        network, x, y = create_network_and_data(case, device="numpy")
        assert cases_by_objective.setdefault(round(network.fit(x, y).objective(x, y), 9), case) == case


def apply_torch_activation(torch, name, x, parameters):
    functional, z = torch.nn.functional, x @ parameters["dense1.weight"] + parameters["dense1.bias"]
    special_cases = {
        "identity": lambda: z,
        "abs": z.abs,
        "logistic": z.sigmoid,
        "sine": z.sin,
        "sine-3": lambda: (3 * z).sin(),
        "prelu": lambda: functional.prelu(z, parameters["dense1.slope"][0]),
        "leaky_relu-0.3": lambda: functional.leaky_relu(z, 0.3),
        "elu-2": lambda: functional.elu(z, 2),
        "maxout": lambda: z.reshape(-1, 2, 5).amax(1),
        "maxout-3": lambda: z.reshape(-1, 3, 5).amax(1),
        "parametric": lambda: torch.lerp(z, functional.selu(z), parameters["dense1.mix"]),
        "rbf": lambda: (
            -((x[..., None] - parameters["dense1.weight"]) * (1 + parameters["dense1.bias"])).square().mean(1)
        ).exp(),
        "custom": lambda: functional.softsign(z),
    }
    return (
        special_cases[name]()
        if name in special_cases
        else getattr(functional, name, lambda _: pytest.skip("not in PyTorch"))(z)
    )


def compute_torch_loss(torch, name, z, y):
    """Return the loss, summed over the rows."""
    functional, distributions, sum_options = torch.nn.functional, torch.distributions, {"reduction": "sum"}

    def compute_mixture_nll(component_count):
        mean, std_logits = z[:, component_count:].reshape(len(z), 2, -1, component_count).permute(1, 0, 3, 2)
        components = distributions.Independent(distributions.Normal(mean, functional.softplus(std_logits) + 1e-4), 1)
        return (
            -distributions.MixtureSameFamily(distributions.Categorical(logits=z[:, :component_count]), components)
            .log_prob(y)
            .sum()
        )

    loss_functions = {
        "squared_error": lambda: functional.mse_loss(z, y, **sum_options) / 2,
        "absolute_error": lambda: functional.l1_loss(z, y, **sum_options),
        "quantile": lambda: functional.l1_loss(z, y, **sum_options) / 2,
        "quantile-0.9": lambda: (0.9 * functional.relu(y - z) + 0.1 * functional.relu(z - y)).sum(),
        "huber": lambda: functional.huber_loss(z, y, **sum_options),
        "huber-0.3": lambda: functional.huber_loss(z, y, delta=0.3, **sum_options),
        "poisson": lambda: functional.poisson_nll_loss(z, y, **sum_options) + (y.xlogy(y) - y).sum(),
        "gaussian": lambda: functional.gaussian_nll_loss(
            z[:, :2], y, (functional.softplus(z[:, 2:]) + 1e-4) ** 2, full=True, **sum_options
        ),
        "mixture": lambda: compute_mixture_nll(3),
        "mixture-1": lambda: compute_mixture_nll(1),
        "sigmoid": lambda: functional.binary_cross_entropy_with_logits(z, y, **sum_options),
        "softmax": lambda: functional.cross_entropy(z, y, **sum_options),
        "sigmoid_squared_error": lambda: functional.mse_loss(z.sigmoid(), y, **sum_options) / 2,
        "clipped_linear": lambda: functional.mse_loss(z.clamp(0, 1), y, **sum_options) / 2,
        "custom": lambda: (z - y).square().log1p().sum(),
    }
    return loss_functions.get(name, lambda: pytest.skip("not in PyTorch"))()


def create_torch_optimizer(torch, name, parameters):
    groups = [
        {"params": [value for key, value in parameters.items() if key.endswith("weight")]},
        {"params": [value for key, value in parameters.items() if not key.endswith("weight")], "weight_decay": 0},
    ]
    optimizers = {
        "sgd": (torch.optim.SGD, {}),
        "momentum": (torch.optim.SGD, {"momentum": 0.9}),
        "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9, "eps": 1e-20}),
        "adam": (torch.optim.Adam, {"eps": 1e-20}),
        "adamw": (torch.optim.AdamW, {"eps": 1e-20, "weight_decay": 0.01}),
    }
    optimizer_class, options = optimizers.get(name) or pytest.skip("PyTorch has no equivalent update rule")
    return optimizer_class(groups, lr=0.05, **options)


@parametrize_by_case
def test_three_steps_match_pytorch(case):
    torch = pytest.importorskip("torch")
    kind, name = case.split()
    names = {"activation": "tanh", "loss": "squared_error", "optimizer": "sgd", kind: name}
    # The libraries add epsilon at different points of the update, so it is made negligible.
    network, x, y = create_network_and_data(case, optimizer=names["optimizer"], epsilon=1e-20)
    parameters = {key: torch.tensor(values, requires_grad=True) for key, values in copy_weights(network).items()}
    optimizer, losses = create_torch_optimizer(torch, names["optimizer"], parameters), []
    for _ in range(3):
        hidden = apply_torch_activation(torch, names["activation"], torch.tensor(x), parameters)
        z = hidden @ parameters["output.weight"] + parameters["output.bias"]
        loss = compute_torch_loss(torch, names["loss"], z, torch.tensor(y)) / len(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(network.fit(x, y).loss_curve_, losses, rtol=1e-10)
    for key, values in parameters.items():
        np.testing.assert_allclose(network.weights[key], values.detach(), atol=1e-10, err_msg=key)
