"""What a tired person does on the page: second clicks, typing errors, stale tabs and ended logins."""

import asyncio
import re
import time
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect

from outgate import events
from outgate.card import GrantOffer
from outgate.task import Task
from outgate.wire.shared_state import JobState, UsageReport
from outgate_review.db import tables
from tests.review.page.conftest import ALICE, capture_screenshot, check_layouts, record_store_write, refresh_page
from tests.support.records import make_read_intent
from tests.support.review_browser import log_in, submit_login_form
from tests.support.review_sidecar import TRACE, make_card

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def get_center(locator):
    """Wait until the control accepts a click, and return its position."""
    await expect(locator).to_be_enabled()
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def list_actions(site, team):
    entries = await site.review.call_ok("GET", "/v1/history")
    return [(entry["did"], entry["refused"]) for entry in entries if entry["namespace"] == team][::-1]


async def lock(site, namespace, user, comment="", policy=""):
    request = {"namespace": namespace, "policy": policy, "comment": comment}
    await site.review.call_ok("POST", "/v1/lock", request, user=user)


async def test_double_tap_on_a_card_for_two_approvers_is_one_approval(site, team):
    phone, sidecar = site.phone, await site.review.connect_sidecar(team)
    id = await sidecar.submit_card(make_card({"quorum": 2}))
    await phone.goto(f"/approvals/{id}")
    position, deny_box = await get_center(phone.locator("#approve")), await phone.locator("#deny").bounding_box()
    for _ in range(2):
        await phone.touchscreen.tap(*position)
        await asyncio.sleep(0.3)
    await expect(phone.locator("#approved")).to_have_text("You approved")
    assert await phone.evaluate("([x, y]) => document.elementFromPoint(x, y).id", position) == "approved"
    assert await phone.locator("#deny").bounding_box() == deny_box
    assert await list_actions(site, team) == [("approve", None)]
    await capture_screenshot(phone, "quorum-phone")


async def test_tap_just_after_a_card_has_loaded_casts_no_vote(site, team):
    id = await (await site.review.connect_sidecar(team)).submit_card(make_card())
    page = await site.browser.new_page(storage_state=await site.page.context.storage_state())
    await page.clock.install(time=0)
    await page.clock.pause_at(60)
    await page.goto(f"{site.url}/approvals/{id}")
    await page.locator("#approve").click(force=True)
    await page.clock.run_for(1000)
    await page.locator("#deny").click()
    await expect(page.locator("#denied")).to_be_visible()
    assert await list_actions(site, team) == [("deny", None)]
    await page.close()


async def test_repeated_form_is_confirmed_once_and_is_not_a_refusal(site, team):
    page, sidecar = site.page, await site.review.connect_sidecar(team)
    await record_store_write(sidecar, TRACE)
    granting, denied = [
        await sidecar.submit_card(make_card(grant_offer=GrantOffer(key * 64, "comments", 9, 60))) for key in "ab"
    ]
    await page.goto(f"/approvals/{await sidecar.submit_card(make_card())}")
    await page.locator("#approve").dblclick()
    await expect(page.locator("#approved")).to_be_visible()
    await page.reload()
    await expect(page.locator(".standing")).to_have_text([f"Approved by {ALICE}. Not sent yet."])
    token = await page.locator("main [name=token]").input_value()
    for path, form in (
        (f"/approvals/{granting}", {"grant": "", "uses": "3"}),
        (f"/approvals/{granting}", {"decision": "withdraw"}),
        (f"/approvals/{denied}", {"decision": "deny"}),
        (f"/stores/{team}/notes", {"shown": "1"}),
        ("/lock", {"namespace": team}),
        ("/unlock", {"namespace": team, "by": ALICE, "comment": "Fixed"}),
        (f"/sessions/{sidecar.session}/revoke", {}),
    ):
        posts = [page.request.post(path, form=form | {"token": token}, max_redirects=0) for _ in range(2)]
        assert [response.status for response in await asyncio.gather(*posts)] == [303, 303], path
    actions = await list_actions(site, team)
    assert [(did.split()[0], refused) for did, refused in actions] == [
        (verb, None) for verb in ("approve", "approve", "withdraw", "deny", "clear", "lock", "unlock", "revoke")
    ]


async def test_unlock_lifts_one_lock_after_a_reason_and_a_team_sees_its_share(site, team):
    page = site.page
    for namespace in (team, "another"):
        await site.review.connect_sidecar(namespace)
    await lock(site, team, "bob", "A loop")
    await lock(site, team, "carol", "A leak")
    await lock(site, "", "admin", "An incident")
    await page.goto("/activity")
    await expect(page.locator(".rows li").first).to_contain_text("admin chose to lock everything")
    await check_layouts(site, "/locks", "locks")
    await expect(page.locator("#locks li")).to_contain_text(["A loop", "A leak", "Stops 1 session that you may see"])
    await expect(page.get_by_role("link", name="Unlock everything")).to_have_count(0)
    del site.auth.teams[ALICE]
    for name, remaining in (("everything", ["bob", "carol"]), (f"namespace {team}, locked by bob", ["carol"])):
        await page.goto("/locks")
        await page.get_by_role("link", name=f"Unlock {name}").dblclick()
        await expect(page.locator("main .note").last).to_contain_text("Another lock stays")
        await page.get_by_label("Why it is safe").fill(" ")
        await page.get_by_label("Why it is safe").press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("give the reason")
        await page.get_by_label("Why it is safe").fill("Fixed")
        await capture_screenshot(page, "unlock")
        await page.get_by_role("button", name="Lift this lock").dblclick()
        await page.wait_for_url("/locks")
        assert [item["order"]["by"] for item in await site.review.call_ok("GET", "/v1/locks")] == remaining
    await site.review.unlock(team)


async def test_update_moves_no_row_under_the_pointer_and_says_that_it_waits(site, team):
    page, sidecar = site.page, await site.review.connect_sidecar(team)
    first, second = [await sidecar.submit_card(make_card()) for _ in range(2)]
    await page.goto("/")
    row = page.locator(f"#row-{second}")
    await row.hover()
    await row.dispatch_event("pointerdown", {"button": 2})
    top = (await row.bounding_box())["y"]
    third = await sidecar.submit_card(make_card())
    await lock(site, team, "bob")
    await refresh_page(page)
    await expect(page.locator(f"#row-{third}")).to_be_visible()
    await expect(page.locator("#locked")).to_contain_text(team)
    await site.review.submit_vote(first)
    await refresh_page(page)
    await expect(page.locator("#paused")).to_be_visible()
    await expect(page.locator("#tab-Queue")).to_have_text("Queue 2")
    assert (await row.bounding_box())["y"] == top
    await capture_screenshot(page, "paused")
    await page.mouse.move(0, 0)
    await refresh_page(page)
    await expect(page.locator("#queue li")).to_have_count(2)
    await expect(page.locator("#paused")).to_be_hidden()
    await site.review.unlock(team)


async def test_every_page_updates_its_banner_and_count_and_flags_a_mistyped_lock(site, team):
    page, sidecar = site.page, await site.review.connect_sidecar(team)
    await record_store_write(sidecar, TRACE)
    paths = "/overview", "/activity", "/records", "/history", f"/sessions/{sidecar.session}/timeline"
    for count, path in enumerate((*paths, f"/stores/{team}/notes"), 1):
        await page.goto(path)
        await sidecar.submit_card(make_card())
        await lock(site, team, "bob", policy="typo")
        await refresh_page(page)
        await expect(page.locator("#locked")).to_have_text(f"No session matches the lock on policy {team}/typo")
        await expect(page.locator("#tab-Queue")).to_have_text(f"Queue {count}")
        await expect(page).to_have_title(re.compile(rf"^\({count}\) \w+ · Outgate"))
        await expect(page.locator("#tabs [aria-current]")).to_have_count(1)
        if path == "/overview":
            await expect(page.locator("#status-tiles a")).to_contain_text(["1 waiting", "1 matching no session"])
            await check_layouts(site, "/activity", "mistyped")
            await expect(page.locator(".rows li").first).to_contain_text("matches no session")
        await site.review.unlock(team, "typo")


async def test_approved_card_says_what_prevents_sending(site, team):
    page, sidecar = site.page, await site.review.connect_sidecar(team)
    id = await sidecar.submit_card(make_card({"expiresAfter": "10m"}))
    await site.review.submit_vote(id)
    await page.goto(f"/approvals/{id}")

    async def expect_status(text):
        await refresh_page(page)
        await expect(page.locator("#standing")).to_contain_text(text)

    await site.review.lock(team)
    await expect_status("Not sent: the agent is locked")
    await site.review.unlock(team)
    await expect_status("Not sent yet")
    async with site.review.database.write() as tx:
        await tx.execute(tables.approvals.update().filter_by(id=id).values(settled=time.time() - 601))
    await expect_status("Never sent: the approval lapsed")
    await site.review.revoke_session(sidecar.session)
    await expect_status("Never sent: the session was revoked")


async def test_overview_and_history_of_data_that_is_days_old(site, team):
    page, sidecar = site.page, await site.review.connect_sidecar(team)
    offer = GrantOffer("a" * 64, "comments", 9, 60, is_default=True)
    old, slow, revoked = [
        await sidecar.submit_card(make_card(target=f"POST /{index}", grant_offer=offer if index == 0 else None))
        for index in range(3)
    ]
    await site.review.submit_vote(old)
    covered = await sidecar.submit_card(make_card(grant_offer=offer))
    await site.review.submit_vote(slow, "deny")
    await site.review.revoke_session(sidecar.session)
    now = time.time()
    async with site.review.database.write() as tx:
        for id, age_days, answer_seconds in ((old, 20, 10), (slow, 5, 3 * 86400), (revoked, 3, 60), (covered, 10, 0)):
            times = {"created": now - age_days * 86400, "settled": now - age_days * 86400 + answer_seconds}
            await tx.execute(tables.approvals.update().filter_by(id=id).values(times))
        await tx.execute(tables.sessions.update().filter_by(id=sidecar.session).values(started=now - 20 * 86400))
    for period, approved, denied, answered in (("24h", 0, 0, ""), ("7d", 0, 2, "00001"), ("30d", 2, 2, "10001")):
        await page.goto(f"/overview?period={period}")
        await expect(page.locator("#cards .legend")).to_contain_text(f"{approved} approved{denied} denied")
        await expect(page.locator("#answered td:last-child")).to_have_text(list(answered))
    await expect(page.locator("#cards .scale span")).to_have_text(["2", "1", "0"])
    offsets = sorted(await page.locator("#cards rect").evaluate_all("bars => bars.map(bar => bar.x.baseVal.value)"))
    assert [(offset - offsets[0]) / 10 for offset in offsets] == [0, 10, 15, 17]
    await check_layouts(site, "/overview?period=30d", "old-overview")
    await page.goto("/history")
    await expect(page.locator(".rows time")).to_have_text(["2 d ago", "2 d ago", "10 d ago", "19 d ago"])
    await expect(page.locator(".rows a").first).to_have_id(f"row-{slow}")


async def test_queue_marks_cards_that_expire_soon_or_are_not_the_users(site, team):
    sidecar = await site.review.connect_sidecar(team)
    for terms in ({"expiresAfter": "90s"}, {"approvers": {"groups": ["dba"]}}, {}):
        id = await sidecar.submit_card(make_card(terms, target=f"POST https://api.example.test/{len(str(terms))}"))
        if "approvers" in terms:
            await site.phone.goto(f"/approvals/{id}")
            await expect(site.phone.get_by_text("You cannot answer")).to_be_in_viewport(ratio=1)
            await capture_screenshot(site.phone, "ineligible-phone")
    await check_layouts(site, "/", "marked-queue")
    await expect(site.page.locator(".rows a:has(.urgent)")).to_contain_text([" s left"])
    await expect(site.page.locator(".foreign")).to_have_count(1)
    await expect(site.page.locator(".foreign")).to_contain_text("Not yours to approve")


async def test_body_whose_kept_part_is_valid_json_still_says_that_it_is_cut(site, team):
    sidecar = await site.review.connect_sidecar(team)
    id = await sidecar.submit_card(make_card(body=b'{"amount": 5}', body_size=10**7))
    await site.page.goto(f"/approvals/{id}")
    await expect(site.page.locator("main .note")).to_contain_text("nobody can see past the first 13")


async def test_session_search_and_a_long_labelled_name_on_a_phone(site, team):
    pod = "billing-reconciler-7d9f8c6b5d-x2k4q"
    sidecar = await site.review.connect_sidecar(team, "billing", pod=pod, task=Task("Settle Überweisung 12"))
    labels = dict.fromkeys(("untrusted", "sensitive", "customer-data"), TRACE.labels["untrusted"])
    await sidecar.send(UsageReport(ask=1, labels=labels, spent={}))
    await sidecar.receive_message(JobState, ask=1)
    await site.review.revoke_session((await site.review.connect_sidecar(team, pod=f"other-{team}")).session)
    await check_layouts(site, "/sessions", "sessions")
    assert (await site.phone.locator(f"#row-{pod} strong").bounding_box())["height"] < 50
    await site.page.get_by_role("searchbox").fill(f"{team}/{pod} ".upper())
    await site.page.get_by_role("button", name="Search").click()
    await expect(site.page.locator(".rows strong")).to_contain_text([pod])
    for text, expected in (("überweisung sensitive", [pod]), ("revoked", ["other"]), ("serviceAccount", []), ("%", [])):
        await site.page.goto(f"/sessions?text={text}")
        await expect(site.page.locator(".rows strong")).to_have_count(len(expected))
        await expect(site.page.locator(".rows strong")).to_contain_text(expected)


async def test_record_search_matches_what_rows_show_and_filters_by_time(site, team):
    page, pod = site.page, f"desk-{team}"
    sidecar = await site.review.connect_sidecar(team, pod=pod)
    await sidecar.record_events(
        make_read_intent("/tickets/91", "read-tickets", "crm"),
        make_read_intent("/tickets/Ü", "read-tickets", "crm"),
        events.Outcome(2, 403, 0, 0),
        events.Held("9140391403" * 2, "v1:91403", "POST /tickets/7", 1791403403.91),
    )
    await (await site.review.connect_sidecar(team)).record_events(make_read_intent("/other", "other", None))
    today, future = f"{datetime.now(UTC):%Y-%m-%d}T00:00", "2999-01-01T00:00"
    for query, expected in (
        ("text=tickets+91", ["/91"]),
        ("text=tickets+403", ["/Ü"]),
        ("text=ü", ["/Ü"]),
        ("text=Allowed+tickets+", ["/Ü", "/91"]),
        (f"text={team}/{pod}+allowed", ["/Ü", "/91"]),
        (f"session={team}/{pod}+&decision=held", ["/7"]),
        (f"rule=Read-Tickets+&credential=CRM+&namespace={team.upper()}+", ["/Ü", "/91"]),
        (f"text=tickets+91&from={today}&to={future}", ["/91"]),
        (f"text=tickets+91&from={future}", []),
        ("text=tickets+91&to=2001-01-01T00:00", []),
    ):
        assert (await page.goto(f"/records?{query}")).status == 200
        targets = await page.locator(".entries code").all_inner_texts()
        assert [target[target.rindex("/") :] for target in targets] == expected, query
    await check_layouts(site, f"/records?text=tickets&from={today}", "search")
    await expect(page.get_by_label("From (UTC)")).to_have_value(today)
    await page.goto(f"/sessions/{pod}/timeline")
    await page.get_by_role("searchbox").fill("tickets")
    await page.get_by_label("Decision").select_option("allowed")
    await page.get_by_role("button", name="Filter").click()
    await expect(page.locator(".entries code")).to_have_text([re.compile("/91$"), re.compile("/Ü$")])


async def test_login_keeps_the_query_and_an_ended_login_keeps_the_card_and_comment(site, team):
    sidecar = await site.review.connect_sidecar(team)
    page = await log_in(site.browser, f"{site.url}/records?text=tickets+91&decision=held", "alice", base_url=site.url)
    await expect(page.get_by_label("Words")).to_have_value("tickets 91")
    id = await sidecar.submit_card(make_card())
    await page.goto(f"/approvals/{id}")
    await page.locator("#comment").fill("Wrong customer")
    await page.context.clear_cookies()
    await refresh_page(page)
    await expect(page.locator("#logged-out")).to_be_visible()
    await page.locator("#deny").click()
    await expect(page.locator("main")).to_contain_text("Wrong customer")
    await capture_screenshot(page, "ended-login")
    await page.get_by_role("link", name="Log in and go back").click()
    await submit_login_form(page, "alice")
    await expect(page.locator("#comment")).to_have_value("Wrong customer")
    await page.locator("#deny").click()
    assert (await sidecar.wait_for_answer(id)).comment == "Wrong customer"
    await page.close()


async def test_wrong_address_or_value_is_explained_with_the_navigation(site, team):
    page = site.page
    await site.review.connect_sidecar(team)
    for path, status, text in (
        ("/nowhere/at/all", 404, "no page at this address"),
        ("/lock", 404, "no page at this address"),
        ("/approvals/0", 404, 'no approval "0"'),
        ("/history?before=today", 400, '"today" is not a valid value for "before"'),
        ("/records?from=today", 400, "give a time such as"),
        ("/overview?period=1y", 400, "give 24h, 7d or 30d"),
    ):
        assert (await page.goto(path)).status == status
        await expect(page.locator("main")).to_contain_text(text)
        await expect(page.locator("#tabs")).to_be_visible()
    await check_layouts(site, path, "error")
    assert (await page.request.get("/v1/nowhere")).headers["content-type"] == "application/problem+json"
    await page.goto("/locks")
    for name, selector, expected in (
        (" ", "[role=alert].standing", "give a Kubernetes name"),
        (f"{team.title()} ", "#locks", team),
    ):
        await page.get_by_label("Namespace", exact=True).fill(name)
        await page.get_by_label("Namespace", exact=True).press("Enter")
        await expect(page.locator(selector)).to_contain_text(expected)
    await site.review.unlock(team)


async def test_viewer_is_offered_no_button(site, team):
    sidecar = await site.review.connect_sidecar(team)
    await record_store_write(sidecar, TRACE)
    offer = GrantOffer("a" * 64, "comments", 9, 60, is_default=True)
    granted, pending = await sidecar.submit_card(make_card(grant_offer=offer)), await sidecar.submit_card(make_card())
    await site.review.submit_vote(granted)
    await lock(site, team, "bob")
    site.auth.viewers.add(ALICE)
    cards = f"approvals/{granted}", f"approvals/{pending}"
    for path in (
        *cards,
        f"sessions/{sidecar.session}",
        f"stores/{team}/notes",
        f"unlock?namespace={team}&by=bob",
        "locks",
    ):
        assert (await site.page.goto(f"/{path}")).status == 200
        assert await site.page.locator("main :is(button:not([hidden]), [href^='/unlock'])").count() == 0, path
    await site.review.unlock(team)
