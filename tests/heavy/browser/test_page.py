"""The report's page in a real Chromium."""

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from pytest_accelsmoke.cli.main import main
from tests.fleet.records import finding, record, save, troubled_fleet
from tests.fleet.test_history import failing, night, store
from tests.heavy.browser.chromium import chromium


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def tile(self, host):
        return self.one(f'#map button[title^="{host}:"]')

    def colour(self, host):
        return self.tile(host).value_of_css_property("background-color")

    def shown_hosts(self):
        script = "return [...document.querySelectorAll('#map button')].filter(t => t.offsetWidth).map(t => t.title)"
        return [title.partition(":")[0] for title in self.browser.execute_script(script)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    def open_report(*arguments):
        main(["report", *map(str, arguments), "--html", str(tmp_path / "page.html")])
        browser.get((tmp_path / "page.html").as_uri())
        return Page(browser)

    yield open_report
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.fixture
def page(open_report, tmp_path_factory):
    return open_report(troubled_fleet(tmp_path_factory.mktemp("results")))


def test_the_map_has_every_host_and_a_colour_for_each_verdict(page):
    assert len(page.shown_hosts()) == 64
    assert len({page.colour(host) for host in ("tn01", "tn04", "tn05", "tn06", "tn10", "tn11")}) == 6


def test_the_map_can_be_coloured_by_a_rate(page):
    assert page.colour("tn07") == page.colour("tn09")
    Select(page.one("#colour")).select_by_index(1)
    assert len({page.colour(host) for host in ("tn07", "tn09", "tn10")}) == 3


def test_a_click_shows_the_hosts_findings(page):
    page.tile("tn02").click()
    assert "cuda:5 matmul gave wrong values\nFix: Replace the card." in page.one("#detail").text
    page.tile("tn11").send_keys(Keys.ENTER)
    assert "No findings" in page.one("#detail").text


def test_each_rate_has_a_plot_whose_outlier_leads_to_its_host(page):
    plots = page.all("#rates svg")
    assert [len(plot.find_elements("css selector", "circle")) for plot in plots] == [1, 1]
    mark = page.one("#rates circle")
    assert mark.rect["x"] < page.one("#rates .floor").rect["x"] < page.one("#rates .median").rect["x"]
    mark.click()
    assert "tn07" in page.one("#detail h2").text
    assert [cell.text for cell in page.all("#detail .slow")] == ["552.5", "3485"]


@pytest.mark.parametrize(
    ("typed", "hosts"), [("TN64", ["tn64"]), ("wrong values", ["tn01", "tn02"]), ("cu128", ["tn09"])]
)
def test_the_filter(page, typed, hosts):
    page.one("#filter").send_keys(typed)
    assert page.shown_hosts() == hosts


def test_a_count_or_a_cause_filters_too(page):
    page.one("#counts .not_ready").click()
    assert page.shown_hosts() == ["tn01", "tn02", "tn03"]
    page.one("#findings .link").click()
    assert page.shown_hosts() == ["tn01", "tn02"]


def test_changes_drills_and_unknown_metrics_are_shown(open_report, tmp_path):
    check = {"id": "site", "device": None, "outcome": "passed", "metrics": {"fan_rpm": 9000}}
    now = save(tmp_path / "now", record("a", "degraded", checks=[check]), record("b", "not_ready", drill=True))
    page = open_report(now, "--previous", save(tmp_path / "before", record("a")))
    assert "READY DEGRADED a" in page.one("#changes").text
    assert "fan_rpm 9000" in page.one("#metrics").text
    assert (page.shown_hosts(), page.one("#drills td").text) == (["a"], "b")


def test_names_and_messages_stay_text(open_report, tmp_path):
    markup = """</script></noscript></title><!--<img src=x onerror="document.title='ran'">$data"""
    found = {**finding(code=markup, message=markup, device=markup), "fix": markup}
    hostile = record(markup, "not_ready", model=markup, stack={markup: markup}, findings=[found], slow={0: 0.5})
    page = open_report(save(tmp_path / "results", hostile, record("__proto__", stack={markup: "1"})))
    page.one("#map .not_ready").click()
    assert page.one("#detail h2").text.endswith(markup)
    assert page.browser.title.startswith("accelsmoke: fleet of 2 hosts")
    assert not page.all("img")


def test_what_to_drain_is_on_the_first_screen_and_the_distributions_are_last(open_report, tmp_path):
    now = save(troubled_fleet(tmp_path / "now"), record("tn02", "not_ready", findings=[finding()], devices=0))
    card = {"id": "cuda:3", "name": "NVIDIA H200", "uuid": "GPU-1234"}
    save(now, {**record("tn01", "not_ready", findings=[finding()]), "devices": [card]})
    page = open_report(now, "--previous", save(tmp_path / "before", record("tn01")))
    tops = [page.one(section).rect["y"] for section in ("#drain", "#findings", "#changes", "#map", "#rates")]
    assert tops == sorted(tops)
    row = page.one("#drain .row")
    assert row.rect["y"] < 300
    assert all(word in row.text for word in ("tn01", "wrong-result", "cuda:3", "GPU-1234"))
    assert not page.one("#panel").is_displayed()

    page.one("#drain .command button").click()
    page.one("#filter").send_keys(Keys.CONTROL, "v")
    pasted = page.one("#filter").get_property("value")
    assert pasted == "scontrol update nodename=tn01 state=drain reason=wrong-result@cuda:3"
    Select(page.one("#scheduler")).select_by_value("kubernetes")
    assert page.all("#drain .command code")[-1].text == "kubectl cordon tn01 tn02"


def test_a_long_list_is_shown_on_request(open_report, tmp_path):
    page = open_report(save(tmp_path, *(record(f"tn{n}", "not_ready", findings=[finding()]) for n in range(20))))
    assert len(page.all("#drain .row")) == 6
    page.one("#drain .more").click()
    assert len(page.all("#drain .row")) == 20


def test_the_historys_page_has_a_plot_beside_each_finding(browser, tmp_path):
    worn = [night("worn", at, rate=1 - at * 0.01) for at in range(20)]
    results = store(tmp_path / "results", failing("<img src=x>", "xxx") + worn)
    main(["history", str(results), "--no-index", "--html", str(tmp_path / "page.html")])
    browser.get((tmp_path / "page.html").as_uri())
    page = Page(browser)
    assert [heading.text for heading in page.all(".node h2")] == ["1. <img src=x>", "2. worn"]
    for text, plot in zip(page.all(".trend div"), page.all(".trend svg"), strict=True):
        assert text.rect["x"] + text.rect["width"] <= plot.rect["x"]
    assert (len(page.all("svg .failed")), len(page.all("svg polyline")), browser.get_log("browser")) == (3, 1, [])


def test_a_large_fleet_fits_a_small_screen(open_report, tmp_path):
    page = open_report(save(tmp_path / "results", *(record(f"tn{number}") for number in range(500))))
    size = page.browser.get_window_size()
    page.browser.set_window_size(500, 900)
    try:
        page.tile("tn0").click()
        assert "tn0" in page.one("#detail h2").text
        assert page.browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    finally:
        page.browser.set_window_size(**size)
