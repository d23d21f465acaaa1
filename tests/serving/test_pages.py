"""The hub's web pages, tested with a browser and with an HTTP client."""

import re
import shutil

import httpx
import pytest
from deployment.rig import wait_until
from playwright.sync_api import expect, sync_playwright
from serving.hubs import FORMULA_COLUMN, REGRESSION_SETTINGS, SCRIPT_COLUMN

from skerry.client.hub_client import join_hub
from skerry.config import Job
from skerry.hub.loss_curves import LossCurves
from skerry.hub.web_middleware import ROLES_BY_SECTION


def sign_in(rig, member):
    http = httpx.Client(base_url=rig.hub.url, verify=rig.tls_context, timeout=60)
    assert http.post("/signin", data={"code": rig.get_client(member).signin()}).status_code == 303
    http.csrf_token = re.search(r'name="proof" value="(.*?)"', http.get("/models").text)[1]
    return http


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_signs_in_watches_a_run_finish_and_tries_the_model(rig):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requested_urls = browser.new_page(ignore_https_errors=True), []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(rig.hub.url)
        page.get_by_label("Code").fill(rig.get_client("analyst").signin())
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("**/runs")

        run = rig.get_client("analyst").submit(
            Job.of(**REGRESSION_SETTINGS, name="watched", download=True)
        )
        wait_until(lambda: rig.get_status(run) == "approving")
        page.goto(f"{rig.hub.url}/runs/{run}")
        expect(page.locator("h1")).to_contain_text("approving", timeout=60_000)
        rig.approve_run(run)
        expect(page.locator("h1")).to_have_text(f"{FORMULA_COLUMN} done", timeout=180_000)
        expect(page.get_by_role("img", name="Validation loss by round")).to_be_visible()
        page.get_by_role("link", name="watched").click()

        assert page.get_by_label("Rows").input_value().endswith(f"temp,{SCRIPT_COLUMN}\n")
        page.get_by_label("Rows").fill(f"site,temp,{SCRIPT_COLUMN}\n{SCRIPT_COLUMN},10,1\n")
        page.get_by_role("button", name="Predict").click()
        page.wait_for_selector("#predictions")
        site, _, target, predicted, *_ = page.locator("#predictions td").all_text_contents()
        expected = rig.post_prediction(
            rig.get_token("a"), "watched", [{"temp": 10, SCRIPT_COLUMN: 1}]
        ).json()
        assert (site, target) == (SCRIPT_COLUMN, FORMULA_COLUMN)
        assert float(predicted) == pytest.approx(expected["predictions"][0]["predicted"], abs=0.01)
        assert (page.title(), page.locator("script").count()) == ("watched · Skerry", 0)

        page.get_by_role("button", name="Sign out").click()
        page.goto(f"{rig.hub.url}/models")
        assert page.url.endswith("/signin")
        assert all(url.startswith(rig.hub.url) for url in requested_urls)


def test_each_role_sees_only_its_authorized_pages(rig):
    private_paths = [f"/runs/{rig.first_run}", f"/runs/{rig.first_run}/report", "/models/level"]
    join_hub(rig.directory / "stranger", rig.client.invite("stranger", "analyst"))
    roles = {"admin": "admin", "a": "owner", "stranger": "analyst", "outsider": "outsider"}
    for member, role in roles.items():
        http = sign_in(rig, member)
        pages = {
            path: http.get(path)
            for path in [*(f"/{name}" for name in ROLES_BY_SECTION), *private_paths]
        }
        for name, allowed_roles in ROLES_BY_SECTION.items():
            assert pages[f"/{name}"].status_code == (200 if role in allowed_roles else 403)
        has_access, text = member in ("admin", "a"), "".join(page.text for page in pages.values())
        assert [pages[path].status_code == 200 for path in private_paths] == [has_access] * 3
        assert ("document.title" in text, FORMULA_COLUMN in text) == (has_access, has_access)
        assert "<script" not in text
        assert all(
            "default-src 'none'" in page.headers["Content-Security-Policy"]
            for page in pages.values()
        )
    for path in [*pages, "/usage.csv", "/"]:
        assert rig.http.get(path).headers["Location"] == "/signin"
    rig.client.revoke("stranger")


def test_forms_require_the_same_origin_and_a_csrf_token(rig):
    http, other = sign_in(rig, "a"), sign_in(rig, "b")
    form = {"rows": f"temp,{SCRIPT_COLUMN}\n1,2", "action": "promote 1"}
    for path, status in (
        ("/models/level/try", 200),
        ("/models/level/change", 303),
        ("/signout", 303),
    ):
        valid_form = form | {"proof": http.csrf_token}
        for data, headers in [
            (form, {}),
            (form | {"proof": other.csrf_token}, {}),
            (valid_form, {"Origin": "https://elsewhere.example"}),
            (valid_form, {"Sec-Fetch-Site": "same-site"}),
        ]:
            assert http.post(path, data=data, headers=headers).status_code == 403
        assert (
            http.post(path, data=valid_form, headers={"Origin": rig.hub.url}).status_code == status
        )
    code = {"code": rig.client.signin()}
    assert http.post("/signin", data=code, headers={"Origin": "null"}).status_code == 403
    assert [http.post("/signin", data=code).status_code for _ in range(2)] == [303, 403]
    assert http.get("/v1/me").status_code == 401


def test_the_form_shows_notes_on_the_rows(rig):
    http = sign_in(rig, "a")
    form = {"rows": f"temp,{SCRIPT_COLUMN}\n1,2\n3,4\nTotal,6\n", "proof": http.csrf_token}
    page = http.post("/models/level/try", data=form).text
    assert "Left out 1 row below the table" in page
    assert 'id="predictions"' in page


def test_revoking_a_member_ends_its_session(rig):
    join_hub(rig.directory / "leaver", rig.client.invite("leaver", "analyst"))
    http = sign_in(rig, "leaver")
    rig.client.revoke("leaver")
    assert http.get("/runs").status_code == 303


def test_formulas_are_escaped_in_csv(rig):
    headers = {"Authorization": f"Bearer {rig.get_token('a')}", "Accept": "text/csv"}
    response = rig.http.post(
        "/v1/models/level/predict",
        json={"temp": 1, SCRIPT_COLUMN: 2},
        headers=headers,
        params={"owner": "=2+2"},
    )
    assert response.text.splitlines()[1].startswith("'=2+2,'=2+2,0,'=1+1,")
    assert ",level,a," in sign_in(rig, "a").get("/usage.csv").text


def test_a_running_job_shows_its_loss_curve(rig, monkeypatch):
    http, pages, record_event = sign_in(rig, "a"), [], LossCurves.record_event

    def record_event_and_fetch_page(curves, event):
        record_event(curves, event)
        if event.completed_rounds == 3 and not pages and curves.by_method:
            pages.append(http.get(f"/runs/{next(iter(rig.hub.scheduler.loss_curves))}").text)

    monkeypatch.setattr(LossCurves, "record_event", record_event_and_fetch_page)
    rig.train_model(name="live", model="trees", trees=4)
    assert "Training together, round 3 of at most" in pages[0]
    assert "Validation loss by round" in pages[0]
    assert 'http-equiv="refresh"' in pages[0]
