"""Another name for `skyrl_agent.threads`, which users may import."""

from skyrl_agent.threads import OwnThread, in_own_thread

__all__ = ["OwnThread", "in_own_thread"]
