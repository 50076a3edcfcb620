"""Finds a dashboard's link, and reads its page."""

import re

from playwright.sync_api import expect

from muster.core.http.token import read_token
from muster.entry.terminal.banner import watch_advice


def link_in(text):
    return found[0] if (found := re.search(r"http://\S+\?key=\w+", text)) else None


def link_of(run):
    return link_in(watch_advice(run.url, read_token(run.folder)))


def chart(page, title):
    """Scrolls to it, and waits until it is drawn."""
    found = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True)).locator(".chart")
    found.scroll_into_view_if_needed()
    expect(found.locator("path.js-line, path.point").first).to_be_attached()
    return found


def drawn(page, title):
    """The y values of each line in a chart."""
    return chart(page, title).evaluate("chart => chart.data.map(line => line.y)")


def figure(page, label):
    return page.locator("#figures div", has=page.get_by_text(label, exact=True)).locator("dd")
