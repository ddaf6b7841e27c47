"""Text summaries of metrics and models."""

from gpubp.model.ensemble import Ensemble
from gpubp.model.metrics import Metrics
from gpubp.preprocessing.table import format_count, format_names

_MAX_LISTED_TARGETS = 20
_LOSS_KEYS = "deviance", "rmse", "weighted_log_loss", "log_loss"  # in order of precedence
_THRESHOLD_NOTES = {"best_f1": " (the best validation F1)"}


def _format_with_baseline(name: str, key: str, metrics: Metrics, suffix: str = "") -> str:
    baseline = metrics["baseline"][key]
    return f"{name} {metrics[key]:.4g}{suffix}, where a constant guess gets {baseline:.4g}"


def _format_regression_metrics(metrics: Metrics, rows: str) -> list[str]:
    baseline, records = metrics["baseline"], metrics["per_target"]
    if len(records) > 1:
        template = "{target!r}: R2 {r2:.4f}, RMSE {rmse:.6g}, MAE {mae:.6g}"
        omitted_count = len(records) - _MAX_LISTED_TARGETS
        return [
            f"R2 {metrics['r2']:.4f} on {rows}, as the mean of {len(records):,} targets",
            *map(template.format_map, records[:_MAX_LISTED_TARGETS]),
            *([f"and {omitted_count:,} more in per_target"] if omitted_count > 0 else []),
        ]
    mean = f"{baseline['guess']:.6g}"
    return [
        f"R2 {metrics['r2']:.4f} on {rows}",
        f"RMSE {metrics['rmse']:.6g}, where always answering {mean} gets {baseline['rmse']:.6g}",
        f"MAE {metrics['mae']:.6g}, where that answer gets {baseline['mae']:.6g}",
    ]


def _format_class_metrics(metrics: Metrics, rows: str) -> list[str]:
    baseline = metrics["baseline"]
    constant, suffix = f"always answering {baseline['guess']!r}", ""
    if isinstance(baseline["guess"], list):
        constant, suffix = "a constant guess", " (every label right)"
    lines = [
        f"accuracy {metrics['accuracy']:.2%}{suffix} on {rows}, where {constant} gets "
        f"{baseline['accuracy']:.2%}",
        _format_with_baseline("log loss", "log_loss", metrics),
    ]
    if "weighted_log_loss" in metrics:
        lines.append(_format_with_baseline("class-weighted log loss", "weighted_log_loss", metrics))
    if metrics.get("auc") is not None:
        positive = metrics.get("positive", metrics["per_class"][1]["label"])  # absent in format 2
        suffix = f" for the class {positive!r}"
        lines += [
            _format_with_baseline("AUC", "auc", metrics),
            _format_with_baseline("average precision", "average_precision", metrics, suffix),
        ]
    return lines + [
        f"precision {point['precision']:.2%} and recall {point['recall']:.2%} for the class "
        f"{metrics['positive']!r} at threshold {point['threshold']}{_THRESHOLD_NOTES.get(name, '')}"
        for name, point in metrics.get("thresholds", {}).items()
    ]


def format_metrics(metrics: Metrics, held_out: bool = False) -> str:
    """Format the main metrics and their constant baselines, one on each line."""
    noun = "weighted " * ("total_weight" in metrics) + "held-out " * held_out + "row"
    format_lines = _format_regression_metrics if "rmse" in metrics else _format_class_metrics
    lines = format_lines(metrics, format_count(metrics["rows"], noun))
    loss = next(key for key in _LOSS_KEYS if key in metrics)
    if loss == "deviance":
        lines.append(_format_with_baseline("Poisson deviance", loss, metrics))
    is_no_better = metrics[loss] >= metrics["baseline"][loss] > 0
    if len(metrics.get("per_target", ())) > 1:  # the RMSE would mix the targets' units
        is_no_better = metrics["r2"] <= 0
    if is_no_better:
        lines.append("On these rows the model is no better than a constant guess.")
    return "\n".join(lines)


def format_validation_scores(held_out: Metrics) -> str:
    """Format `history.held_out` and its other scores, each with the rows that it stands for."""
    return "\n\n".join(
        (f"On {metrics['scope']}:\n" if "scope" in metrics else "")
        + format_metrics(metrics, held_out=True)
        for metrics in (held_out, *held_out.get("other_scores", ()))
    )


def format_model(model: Ensemble) -> str:
    """Format a model's targets, inputs, architecture and any validation metrics."""
    architecture, history = model.architecture, model.history
    names = model.targets.names
    subject = f"of {format_names(names)}:" if names else "for"
    columns = format_count(len(model.encoding.input_slices), "column")
    networks = f"An ensemble of {model.members} networks" if model.members > 1 else "One network"
    layers = "-".join(map(str, architecture.layers))
    lam = f", lam {history.settings['lam']:.3g}" if history.settings.get("lam") else ""
    lines = [
        f"A model {subject} {model.targets.describe()}, from {columns}.",
        f"{networks} of {layers} {architecture.activation} units, {architecture.loss} loss{lam}.",
    ]
    if history.held_out:
        lines.append(format_validation_scores(history.held_out))
    return "\n".join(lines)
