"""These were released under this module, and now live in `skyrl_agent.threads`."""

from skyrl_agent.threads import in_thread, outlast_cancellation, start_in_thread

__all__ = ["in_thread", "outlast_cancellation", "start_in_thread"]
