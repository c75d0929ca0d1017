"""What --help says of a subcommand."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Each argument's metavar as it is written: Typer would add braces and dots to it."""
        arguments = (p for p in self.params if p.param_type_name == "argument")
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which the list of commands then wraps."""
        return super().get_short_help_str(len(self.help or ""))
