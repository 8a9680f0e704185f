"""The functions that a formula expression calls, and the conditions at which it is not smooth."""

import ast
from functools import lru_cache

from epiknot.formulas.names import find_names, quote, replace_names

_STEP_FUNCTIONS = frozenset(
    {"floor", "ceil", "round", "around", "rint", "trunc", "fix", "sign", "heaviside", "digitize"}
    | {"searchsorted", "floor_divide", "astype", "greater", "greater_equal", "less", "less_equal"}
)


@lru_cache(maxsize=256)
def _parse_expression(expression: str) -> tuple[ast.expr, dict[str, str]]:
    """Return the syntax tree under generated column names, and the column that each of those names."""
    aliases = {name: f"column_{index}" for index, name in enumerate(find_names(expression))}
    tree = ast.parse(replace_names(expression, aliases.__getitem__).strip(), mode="eval").body
    return tree, {alias: name for name, alias in aliases.items()}


def _get_function_name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)


def get_function_names(expression: str) -> set[str]:
    """Return the names of the functions that ``expression`` calls; ``//`` and ``%`` count as ``floor_divide``."""
    nodes = list(ast.walk(_parse_expression(expression)[0]))
    names = {_get_function_name(node) for node in nodes if isinstance(node, ast.Call)}
    has_division = any(isinstance(node, ast.FloorDiv | ast.Mod) for node in nodes)
    return names | {"floor_divide"} if has_division else names


def get_branch_expressions(expression: str, time: str) -> list[str]:
    """Return piecewise constant expressions of ``time`` that change where ``expression`` has a jump or kink."""
    tree, columns = _parse_expression(expression)
    branches = (branch for node in ast.walk(tree) for branch in _get_node_branches(node))
    restored = (replace_names(branch, lambda alias: quote(columns[alias])) for branch in branches)
    return [branch for branch in dict.fromkeys(restored) if time in find_names(branch)]


def _get_node_branches(node: ast.AST) -> list[str]:
    match node:
        case ast.Compare() | ast.BinOp(op=ast.FloorDiv()):
            return [ast.unparse(node)]
        case ast.BinOp(op=ast.Mod()):
            return [ast.unparse(ast.BinOp(node.left, ast.FloorDiv(), node.right))]
        case ast.Call():
            return _get_call_branches(node)
    return []


def _get_call_branches(call: ast.Call) -> list[str]:
    function = _get_function_name(call)
    arguments = [*call.args, *(each.value for each in call.keywords)]
    if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) != "np":
        arguments.insert(0, call.func.value)  # A method, such as age.clip(0, 90).
    texts = [text for argument in arguments if (text := f"({ast.unparse(argument)})") != "(None)"]
    if function in _STEP_FUNCTIONS or (function == "bs" and "degree=0" in map(ast.unparse, call.keywords)):
        return [ast.unparse(call)]
    match function, texts:
        case "maximum" | "minimum" | "fmax" | "fmin" | "clip", [value, *bounds]:
            return [f"{value} > {bound}" for bound in bounds]
        case "abs" | "absolute" | "fabs", [value]:
            return [f"{value} > 0"]
        case "mod" | "remainder" | "fmod", [value, period]:
            return [f"{value} // {period}"]
        case "interp", [value, knots, *_]:
            return [f"np.digitize({value}, {knots})"]
    return []
