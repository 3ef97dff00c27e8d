"""Text for a terminal."""

from skyrl_agent.terminal import printable

__all__ = ["duration", "figure", "printable"]


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"
