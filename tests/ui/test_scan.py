"""A scan from the app's first page."""

import pytest
from playwright.sync_api import expect

from tests.fakes import write_photos
from tests.ui.harness import AppClient, open_stored_audit

CAPTION = "Ingrid Solheim mends her nets at Reine harbor"


def test_scan_from_home_page_shows_match_and_continues_as_full_audit(app, tmp_path):
    url, models = app
    models.answer = lambda request: CAPTION
    client = AppClient(url)
    client.call_checked("create_audit", scenario="few")
    [photo] = write_photos(tmp_path / "photos", 1)
    client.add_photos({"nets.png": photo.read_bytes(), "nets.txt": CAPTION.encode()})
    estimate_text = str(client.call_checked("show_estimate"))
    assert "Finding nothing is the usual result" in estimate_text
    client.run_audit()
    assert len(models.requests) == 2
    assert "The model gave a whole title" in client.get_text("results")

    client.call_checked("end_scan")
    client.call_checked("remove_probe_signals")
    with open_stored_audit(tmp_path) as audit:
        assert audit.settings.preset == "default"
        assert "probes" not in audit.settings.signals


@pytest.mark.browser
def test_scan_in_browser_asks_for_no_controls_until_it_ends(app, open_page, tmp_path):
    url, models = app
    models.answer = lambda request: CAPTION
    [photo] = write_photos(tmp_path / "photos", 1)
    (caption_path := photo.with_suffix(".txt")).write_text(CAPTION)
    page = open_page(url)
    page.get_by_label("One photo or thousands").check()
    page.get_by_label("Choose photos").set_input_files([photo, caption_path])
    page.locator("#as-read").wait_for()
    expect(page.locator("#add-control")).to_have_count(0)
    page.get_by_role("link", name="Next: choose the model").click()
    page.get_by_role("button", name="Start the run").click()
    page.get_by_text("The model gave a whole title").first.wait_for()
    page.get_by_role("button", name="Add controls").click()
    page.locator("#add-control").wait_for()
