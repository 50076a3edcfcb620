"""The web page that shows a run."""

PATH = "/dashboard"


def link(url: str, key: str) -> str:
    return f"{url}{PATH}/?key={key}"
