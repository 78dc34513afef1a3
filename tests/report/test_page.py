"""The page in a browser: its drawings, its details and its keys."""

import itertools
import json

import onnx
import pytest

from tests.report.support import blocks, overlap, rectangles, report_on, timed_report
from tests.support import DIGITS, invoke, parse

# Points along the drawn edges that lie inside a box.
EDGES_THROUGH_BOXES = """() => {
    const edges = document.querySelector(".edge");
    const boxes = [...document.querySelectorAll(".box")].map((box) => box.transform.baseVal[0].matrix);
    const { width, height } = document.querySelector(".body").getBBox();
    const points = Array.from({ length: 400 }, (_, i) => edges.getPointAtLength(edges.getTotalLength() * i / 400));
    return points.filter(({ x, y }) => boxes.some(({ e, f }) => x > e + 1 && x < e + width - 1 && y > f + 1 && y < f + height - 1)).length;
}"""


def box(page, number):
    return page.locator(f'.box[data-id="{number}"] .body')


def stands_for(page):
    return page.locator("#details .names li > :first-child").all_inner_texts()


def test_every_partition_is_drawn_and_described(show, device):
    report = report_on(DIGITS, device, precision="fp16")
    page, entries = show(report, "digits"), report.to_dict()["partitions"]
    assert page.inner_text("h1") == "digits"
    assert "image: f32[1,1,8,8]" in page.inner_text("header")
    assert "precision fp16, tune off" in page.inner_text("header")
    assert ("no GPU was asked" in page.inner_text("header")) == (device == "cpu")
    assert page.locator("#summary dd").first.inner_text() == str(len(entries))
    colours = set()
    for entry in entries:
        box(page, entry["id"]).click(position={"x": 4, "y": 4})
        details = page.inner_text("#details")
        assert entry["reason"] in details and entry.get("engine", "") in details
        assert stands_for(page) == entry["nodes"]
        assert page.text_content(".box.selected .number") == str(entry["id"])
        assert page.inner_text("#list [aria-selected] .number") == str(entry["id"])
        colours.add(
            (entry["backend"], box(page, entry["id"]).evaluate("e => getComputedStyle(e).fill"))
        )
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) > 1


def test_a_partition_links_to_what_it_reads_and_what_reads_it(show):
    page = show(report_on(blocks(2)))
    page.fill("#search", "concat_6")
    page.press("#search", "Enter")
    links = page.locator("dt:text('Read') + dd button")
    assert links.all_inner_texts() == ["3 matmul", "4 matmul", "5 softmax", "7 matmul"]
    links.last.click()
    assert stands_for(page) == ["MatMul_7"]


def test_boxes_lie_apart_and_edges_go_around_them(show):
    page = show(report_on(blocks(12)))
    boxes = rectangles(page, ".body")
    assert not any(overlap(a, b) for a, b in itertools.combinations(boxes, 2))
    assert boxes[-1]["left"] > boxes[0]["right"]  # it wrapped into columns
    assert page.evaluate(EDGES_THROUGH_BOXES) == 0


def test_pan_and_zoom(show):
    page = show(report_on(blocks(3)))
    start = rectangles(page, ".body")[3]
    x, y = round(start["x"]) + 3, round(start["y"]) + 3
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 50, y + 30, steps=3)
    page.mouse.up()
    moved = rectangles(page, ".body")[3]
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((50, 30), abs=0.1)
    assert page.locator(".box.selected").count() == 0  # a drag is no click

    page.mouse.wheel(0, -300)
    page.wait_for_function(
        f"() => document.querySelector('.body').getBoundingClientRect().width > {1.5 * start['width']}"
    )
    zoomed = rectangles(page, ".body")[3]
    assert (zoomed["x"], zoomed["y"]) == pytest.approx((moved["x"], moved["y"]), abs=4)
    page.press("#graph", "ArrowDown")
    assert rectangles(page, ".body")[3]["y"] < zoomed["y"]
    page.click("#fit")
    assert rectangles(page, ".body")[3] == pytest.approx(start)


def test_the_arena_shows_buffers_apart_and_is_full_at_its_peak(show):
    page = show(report_on(blocks(3)))
    page.eval_on_selector("#arena", "e => e.classList.remove('sparse')")  # outlines would overlap
    (plot,), buffers = rectangles(page, "#arena"), rectangles(page, ".buffer")
    assert len(buffers) == 1 + 12
    assert not any(overlap(a, b) for a, b in itertools.combinations(buffers, 2))
    assert max(b["bottom"] for b in buffers) == pytest.approx(plot["bottom"], abs=1.5)
    page.mouse.click(plot["left"] + plot["width"] * 2.5 / 12, plot["top"] + 5)
    assert page.inner_text("#arena-note") == f"{3 * 128 + 384} B in use at partition 2"


def test_the_peak_is_marked_and_lists_its_tensors(show):
    page = show(report_on(blocks(1)))
    assert page.inner_text("#peak") == "Peak: 768 B at partition 2"
    (plot,), (mark,) = rectangles(page, "#arena"), rectangles(page, ".peak")
    assert mark["left"] == pytest.approx(plot["left"] + plot["width"] * 2.5 / 4, abs=2)
    page.click("#peak")
    assert page.inner_text("#details h2") == "Memory peak: 768 B"
    rows = [text.split()[:3] for text in page.locator(".tensors tr").all_inner_texts()]
    assert rows == [["384", "B", "c0"], *(["128", "B", name] for name in ("h0", "a0", "b0"))]


def test_every_part_is_a_few_keys_away(show):
    page, stops = show(report_on(blocks(60))), []
    for _ in range(8):
        page.keyboard.press("Tab")
        stops.append(
            page.evaluate("() => document.activeElement.id || document.activeElement.tagName")
        )
    assert stops == ["graph", "peak", "arena", "search", "overview", "list", "details", "BUTTON"]

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.locator("#details h2").first.inner_text()

    assert after("Enter").startswith("Partition ")  # a finding's link
    assert after("Shift+Tab", "End", "ArrowUp") == "Partition 238: concat"
    assert after("Tab", "Tab", "Enter") == "Memory: 768 B"
    assert after(*["Shift+Tab"] * 4, "Home", "ArrowRight", "ArrowRight") == "Memory peak: 768 B"
    assert after("Escape").startswith("Where the work is")


@pytest.mark.parametrize(("width", "height"), [(700, 800), (390, 760), (1280, 600)])
def test_the_details_are_in_view_beside_what_was_chosen(show, width, height):
    page = show(report_on(blocks(3)), size={"width": width, "height": height})
    for chosen, number in [(box(page, 5), 5), (page.locator("#list li").last, 11)]:
        chosen.click()
        assert page.inner_text("#details h2").startswith(f"Partition {number}:")
        for part in rectangles(page, "#graph, #arena, #list, #details"):
            assert 0 <= part["top"] < part["bottom"] <= height and part["right"] <= width
        assert rectangles(page, "#details")[0]["height"] > 200


def test_a_box_keeps_its_number_when_the_graph_is_small(show):
    page = show(report_on(blocks(20)))
    label = page.locator('.box[data-id="41"] text:visible')
    assert label.text_content() == "41 softmax" and label.bounding_box()["height"] > 7


def test_one_node_of_2000_can_be_found(show):
    page = show(report_on(blocks(500)))
    (frame,), boxes = rectangles(page, "#graph"), rectangles(page, ".body")
    assert len(boxes) == 2000 and all(overlap(frame, b) for b in boxes)
    page.keyboard.press("/")
    page.keyboard.type("SOFTMAX_177")
    assert page.inner_text("#count").startswith("3 of 2,000")
    assert page.locator(".box:not(.dimmed)").count() == page.locator("#list li").count() == 3
    for key, name in [("Enter", "177"), ("Shift+Enter", "1777"), ("Shift+Enter", "1773")]:
        page.keyboard.press(key)
        assert stands_for(page) == [f"Softmax_{name}"]
        label = rectangles(page, ".box.selected .ops")[0]
        assert overlap(frame, label) and label["height"] > 10


def test_names_stay_text(show):
    names = [
        "</script><script>alert(1)</script>",
        '<img src=x onerror="alert(1)">',
        "<!--<script>",
        "$data &lt; \u4e2d",
    ]
    model = blocks(2)
    for node, name in zip(model.graph.node, [*names, "a\nb\u202ec"], strict=False):
        node.name = name
    page = show(report_on(model), "</title><b>bold")
    assert page.inner_text("h1") == "</title><b>bold"
    for number, name in enumerate([*names, r"a\nb\u202ec"]):
        page.locator("#list li").nth(number).click()
        assert stands_for(page) == [name]
    for name in names:
        page.fill("#search", name)
        assert stands_for(page) == [name]
    page.click("#overview")
    assert page.locator("img, b").count() == 0


def test_times_are_shown_slowest_first(show):
    page = show(timed_report(blocks(1), [2, 1, 4, 3]))
    assert (
        page.locator("#details h2").first.inner_text()
        == "Where the time goes: 10 us, for a floor of 4 us"
    )
    assert "10 \u00b5s" in page.inner_text("#summary")
    assert page.locator("#list .number").all_inner_texts() == ["2", "3", "0", "1"]
    page.locator("#list li").first.click()
    assert "4 \u00b5s, 40.0% of all" in page.inner_text("#details")
    assert "2000 TFLOP/s, 500 GB/s" in page.inner_text("#details")


@pytest.mark.gpu
def test_the_page_of_a_profile_from_a_gpu(show):
    report = report_on(DIGITS, "cuda", profile=True, precision="fp16")
    page, entries = show(report), report.to_dict()["partitions"]
    slowest = max(entries, key=lambda entry: entry["seconds"])
    assert page.inner_text("#details").startswith("Where the time goes")
    page.locator("#list li").first.click()
    details = page.inner_text("#details")
    assert details.startswith(f"Partition {slowest['id']}:")
    assert "Floor" in details and slowest["engine"] in details
    page.click("#peak")
    assert report.to_dict()["peak"]["tensors"][0]["name"] in page.inner_text("#details")


def test_the_host_stands_between_segments(show):
    body = "r = Relu(x) i = NonZero(r) f = Cast<to=1>(i) y = Softmax(f)"
    report = report_on(parse("float[4,8] x", body))
    page = show(report)
    host = next(p["id"] for p in report.to_dict()["partitions"] if p["backend"] == "host")
    page.locator("#list li").nth(host).click()
    linked = [
        int(text.split()[0])
        for text in page.locator("dt:text('Read') + dd button").all_inner_texts()
    ]
    assert "depends on data" in page.inner_text("#details")
    assert min(linked) < host < max(linked)


def test_a_model_with_nothing_to_run(show):
    page = show(report_on(parse("float[4] x", "y = Identity(x)")))
    assert page.inner_text("#count").startswith("0 partitions")


def test_dark_follows_the_system(show):
    page = show(report_on(blocks(1)))
    shades = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shades.append(
            page.evaluate("() => +getComputedStyle(document.body).backgroundColor.match(/\\d+/)")
        )
    assert shades[0] > 200 > 50 > shades[1]


def test_the_command_profiles_only_on_a_gpu(device, tmp_path):
    flags = "--profile", "--json", "--tune", "off", "--html", tmp_path / "a.html"
    result = invoke("report", DIGITS, "--device", device, *flags)
    if device == "cpu":
        assert result.exit_code == 1 and "profiling needs a GPU" in result.stderr
    else:
        assert sum(entry["seconds"] for entry in json.loads(result.stdout)["partitions"]) > 0
        assert '"floor_seconds":' in (tmp_path / "a.html").read_text()


def test_the_command_writes_the_page(tmp_path):
    flags = "--device", "cpu", "--tune", "off", "--html"
    assert invoke("report", DIGITS, *flags, tmp_path / "a.html").stdout == ""
    assert (tmp_path / "a.html").read_text() == report_on(DIGITS).to_html()
    assert '"title":"digits.onnx"' in (tmp_path / "a.html").read_text()
    assert json.loads(invoke("report", DIGITS, "--json", *flags, tmp_path / "b.html").stdout)
    assert "cannot write" in invoke("report", DIGITS, *flags, tmp_path / "absent" / "a.html").stderr
    onnx.save(blocks(1), model := tmp_path / "m.onnx")
    assert "is the model itself" in invoke("report", model, *flags, model).stderr
