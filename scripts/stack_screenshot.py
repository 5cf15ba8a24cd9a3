"""Takes the screenshot for docs/debug-a-crash.md. It needs Chromium, and `make stack` once."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from scripts.stack import ROOT, Stack, free_ports

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), free_ports()) as stack:
        stack.start_jaeger()
        stack.start_collector()
        environment = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url("OTLP_HTTP"),
            "OTEL_SERVICE_NAME": "reports",
        }
        for flags in (["--crash"], []):
            command = [sys.executable, ROOT / "examples" / "report.py", "report-1", *flags]
            subprocess.run(command, cwd=folder, env=environment)

        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=QUIET
            )
            page = browser.new_page(viewport={"width": 1400, "height": 1045})
            jaeger = stack.url("JAEGER_HTTP")
            # The UI would fetch an icon font from the internet.
            page.route(lambda url: not url.startswith(jaeger), lambda route: route.abort())
            page.goto(f"{jaeger}/search?service=reports")
            page.get_by_placeholder("error=true").fill("noetic.run.id=report-1")
            page.get_by_role("button", name="Find Traces").click()
            page.get_by_text("invoke_workflow report").click()
            page.locator(".span-row").first.wait_for()
            # Fold the finished steps, so that both attempts fit.
            finished = page.locator(".span-row:not(:has(.SpanBarRow--errorIcon))")
            for row in finished.filter(has_text="step summarise").all():
                row.locator(".SpanTreeOffset--iconWrapper").click()
            page.add_style_tag(content=".anticon { visibility: hidden }")
            page.mouse.move(0, 0)
            page.evaluate("window.scrollTo(0, 0)")
            page.screenshot(path=ROOT / "docs" / "images" / "jaeger-crash.png")


if __name__ == "__main__":
    main()
