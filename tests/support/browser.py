"""Lays pages out in headless Chromium, and reports what a reader would get."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support import lacking

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
# A page allows no scripts, so this one reads it from outside its frame.
_READER = """
onload = () => {
  const seen = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const all = (selector) => [...page.querySelectorAll(selector)];
    const box = (item) => (({x, y, width, height}) => ({x, y, width, height}))(item.getBoundingClientRect());
    all("details").forEach((item) => item.open = true);
    return {
      verdict: page.querySelector("h1").textContent,
      text: page.body.innerText,
      sections: all("h2").map((item) => item.textContent),
      tags: [...new Set(all("*").map((item) => item.localName))],
      attributes: [...new Set(all("*").flatMap((item) => item.getAttributeNames()))],
      pictures: all("img").map((item) => ({loaded: item.naturalWidth > 0, source: item.src, ...box(item)})),
      tables: all("table").map((table) => [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent))),
      charts: Object.fromEntries(all("svg.plot").map((chart) => [
        chart.getAttribute("aria-label"),
        [...chart.children].map((item) => ({style: [item.localName, ...item.classList].join(" "), ...box(item)})),
      ])),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    };
  });
  document.body.textContent = JSON.stringify(seen);
};
"""


def browse(*pages, width=1100):
    """For each page's path, a dictionary of what `_READER` sees."""
    frames = (f'<iframe width="{width}" srcdoc="{html.escape(page.read_text("utf-8"))}"></iframe>' for page in pages)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        reader = Path(folder, "reader.html")
        reader.write_text(f"<!doctype html><meta charset=utf-8><script>{_READER}</script>{''.join(frames)}", "utf-8")
        dom = chromium(f"--user-data-dir={folder}", "--dump-dom", reader.as_uri())
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def tab(*flags):
    """A Playwright page, for pages that have scripts."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=_program(), args=[*_FLAGS[1:], *flags]).new_page()
        page.set_default_timeout(120_000)
        yield page


def _program():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    return program or lacking("Chromium is not installed")


def chromium(*arguments):
    # It refuses to start its sandbox as root.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [_program(), *_FLAGS, *as_root, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
