"""Steps and tools on other machines.

On the host, `dispatcher` starts `jobs` and `requests` serves what they ask for. On a worker,
`worker` runs the code, whose `context` asks the host through a `connection`. `protocol` is what the
two sides share, and `ray_executor` and `ray_tasks` carry their messages on Ray.
"""
