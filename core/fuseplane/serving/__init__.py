"""The engine on a thread of its own, OpenAI's API on that, and the server and the batch runner on that."""
