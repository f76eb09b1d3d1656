"""Reads options that come as text, from Trainer's `optim_args` or the command line."""

import ast
from typing import Any

_WORDS = {"true": True, "false": False, "none": None}


def parsed(text: str | None, source: str = "optim_args=") -> dict[str, Any]:
    """Such as "state_format=int8, betas=(0.9, 0.95)". A bare word is a string."""
    try:
        call = ast.parse(f"options({(text or '').strip()})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError("a value has no name")
        options = {
            str(each.arg): _WORDS.get(each.value.id.lower(), each.value.id)
            if isinstance(each.value, ast.Name)
            else ast.literal_eval(each.value)
            for each in call.keywords
        }
        if len(options) < len(call.keywords):
            raise ValueError("a name comes twice")
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"{source}{text!r} is not like 'state_format=int8,betas=(0.9,0.95)', with each name once"
        ) from error
    return options
