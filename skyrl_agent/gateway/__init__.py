"""The endpoint, in OpenAI's and Anthropic's formats, that records every episode as a tree of tokens."""
