"""A process with a window on the user's display is spared; an automated browser is terminated."""

import pytest

from support import work_scenarios
from support.machine import get_process_names
from support.real_programs import Browser, start_display

pytestmark = [pytest.mark.needs("chromium", "Xvfb", "xdg-open"), pytest.mark.private]


def test_browser_started_by_xdg_open_is_spared_with_user_tabs(machine):
    assert work_scenarios.check_browser_tabs(machine, machine.start_session)
    [lease] = machine.list_leases()
    assert "chromium" in {x["name"] for x in lease["processes"] if x["role"] == "spared"}


def test_browser_is_spared_by_reap_and_terminated_by_close_spared(machine):
    start_display(machine)
    browser, session = Browser(machine), machine.start_session()
    session.run(f"xdg-open {browser.register_page('page')} &")
    assert browser.is_page_open("page")
    session.trigger_teardown("reaped")
    assert browser.is_page_open("page", timeout_seconds=10)
    machine.run(f"acp-leash close --spared {session.lease_id}")
    assert session.wait_for_cleanup()


@pytest.mark.parametrize(
    "template",
    [
        "{browser} --headless --remote-debugging-port=0",
        "{browser} --enable-automation --remote-debugging-port=0 --user-data-dir=profile",
        "xvfb-run --auto-servernum {browser}",
    ],
    ids=["headless", "remote-controlled", "display started by the agent"],
)
def test_automated_browser_is_terminated(machine, template):
    start_display(machine)
    browser, session = Browser(machine), machine.start_session("--linger", "2")
    session.run(f"{template.format(browser=browser.command)} {browser.register_page('page')} &")
    assert browser.is_page_open("page")
    session.close()
    assert session.wait_for_cleanup()
    assert "chromium" not in get_process_names(machine.list_processes())
    assert not machine.wait_for_process("Xvfb").wait_for_exit(0)  # the user's display
