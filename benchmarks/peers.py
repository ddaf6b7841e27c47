"""A case in each library: the same dtype, start and cost, written as that library runs it best."""

import numpy as np

import gpubp


def list_weights_and_biases(case, params):
    """[W1, b1, W2, ...], each W as outputs x inputs."""
    thetas = gpubp.roll(params, case.layers)
    return [np.array(part, order="C") for theta in thetas for part in (theta[:, 1:], theta[:, 0])]


def make_torch_model(case, params, backend, precision="float32"):
    """The leaves, the data, and the mean loss and the penalty as functions."""
    import torch
    from torch.nn import functional

    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    leaves = [
        torch.tensor(p, device=backend, requires_grad=True)
        for p in list_weights_and_biases(case, params)
    ]
    X, Y = torch.tensor(case.X, device=backend), torch.tensor(case.Y, device=backend)
    g = (lambda z: z) if case.activation == "identity" else getattr(torch, case.activation)
    sum_losses = {
        "logistic": functional.binary_cross_entropy_with_logits,
        "softmax": functional.cross_entropy,
        "squared": lambda z, Y, reduction: functional.mse_loss(z, Y, reduction=reduction) / 2,
    }[case.loss]

    def compute_loss(a, Y):
        for W, b in zip(leaves[:-2:2], leaves[1:-2:2], strict=True):
            a = g(functional.linear(a, W, b))
        return sum_losses(functional.linear(a, *leaves[-2:]), Y, reduction="sum") / len(Y)

    def compute_penalty():
        return case.lam / (2 * len(X)) * sum(W.view(-1) @ W.view(-1) for W in leaves[::2])

    return leaves, X, Y.argmax(1) if case.loss == "softmax" else Y, compute_loss, compute_penalty


def make_jax_model(case, params, backend, precision="float32"):
    """The leaves, the data, and the cost as a function of them."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", case.X.dtype == np.float64)
    jax.config.update("jax_default_matmul_precision", "high" if precision == "tf32" else "highest")
    g = (lambda z: z) if case.activation == "identity" else getattr(jax.nn, case.activation)
    terms = {
        "logistic": lambda z, Y: jax.nn.softplus(z) - Y * z,
        "softmax": lambda z, Y: -Y * jax.nn.log_softmax(z),
        "squared": lambda z, Y: (z - Y) ** 2 / 2,
    }[case.loss]

    def compute_cost(leaves, a, Y):
        for W, b in zip(leaves[:-2:2], leaves[1:-2:2], strict=True):
            a = g(a @ W + b)
        penalty = case.lam / 2 * sum(jnp.vdot(W, W) for W in leaves[::2])
        return (terms(a @ leaves[-2] + leaves[-1], Y).sum() + penalty) / len(Y)

    leaves = [np.ascontiguousarray(p.T) for p in list_weights_and_biases(case, params)]
    return *jax.device_put((leaves, case.X, case.Y), jax.devices(backend[:4])[0]), compute_cost


def make_sklearn_model(case, params):
    """An estimator whose weights are the parameters."""
    from sklearn.neural_network import MLPClassifier

    activation = "logistic" if case.activation == "sigmoid" else case.activation
    model = MLPClassifier(case.layers[1:-1], activation, alpha=case.lam)
    parts = list_weights_and_biases(case, params)
    model.coefs_, model.intercepts_ = [np.ascontiguousarray(W.T) for W in parts[::2]], parts[1::2]
    model.n_layers_, model.n_outputs_ = len(case.layers), case.layers[-1]
    model.out_activation_ = case.loss
    return model


def capture_torch_graph(function):
    """Return a function that replays this one as a CUDA graph, and returns its outputs."""
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = function()

    def replay_graph():
        graph.replay()
        return outputs

    replay_graph.captured = function  # the graph does not keep its inputs alive
    return replay_graph


# Each of these returns a function that computes the cost and its gradient, and returns the cost as
# the library's own scalar.


def make_gpubp_gradient(case, backend, precision="float32"):
    objective = gpubp.Objective(*case, backend=backend, precision=precision)
    params = objective.backend.asarray(case.make_params())
    return lambda: objective(params)[0]


def make_torch_gradient(case, backend, precision="float32", use_graph=False):
    import torch

    model = make_torch_model(case, case.make_params(), backend, precision)
    leaves, X, Y, compute_loss, compute_penalty = model

    def compute_gradient():
        J = compute_loss(X, Y) + compute_penalty()
        return J.detach(), torch.autograd.grad(J, leaves)

    evaluate = capture_torch_graph(compute_gradient) if use_graph else compute_gradient
    return lambda: evaluate()[0]


def make_torch_graph_gradient(case, backend, precision="float32"):
    return make_torch_gradient(case, backend, precision, use_graph=True)


def make_jax_gradient(case, backend, precision="float32"):
    import jax

    leaves, X, Y, compute_cost = make_jax_model(case, case.make_params(), backend, precision)
    evaluate = jax.jit(jax.value_and_grad(compute_cost))
    return lambda: evaluate(leaves, X, Y)[0]  # one executable, so the gradient is ready with it


def make_sklearn_gradient(case, backend, precision="float32"):
    model, hidden = make_sklearn_model(case, case.make_params()), len(case.layers) - 1
    buffers = [[case.X] + [None] * hidden, [None] * hidden, [None] * hidden, [None] * hidden]
    return lambda: model._backprop(case.X, case.Y, None, *buffers)[0]
