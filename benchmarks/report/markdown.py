"""Formatting of tables and measurements as Markdown."""

UNITS = {"s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")], "B": [(1 << 20, "MiB")]}


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def format_number(value, digits=3):
    """Format `value` with `digits` significant digits and no exponent."""
    return f"{float(f'{value:.{digits}g}'):f}".rstrip("0").rstrip(".")


def format_mean_and_range(values):
    low, high = (format_number(bound(values), 2) for bound in (min, max))
    return f"{format_number(sum(values) / len(values))} ({low} to {high})"


def format_quantity(value, unit):
    scales = UNITS.get(unit, [(1, unit)])
    scale, name = next((pair for pair in scales if value >= pair[0]), scales[-1])
    return f"{format_number(value / scale)} {name}"


def format_machine(results):
    description = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in description["versions"].items())
    return (
        f"Measured on {description['device']} with {description['threads']} threads: "
        f"Python {description['python']}, {versions}."
    )
