"""The report's curves, and the page in a browser."""

import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn import calibration, metrics

import edet
from edet.cli import main
from edet.metrics import curves


@given(st.integers(0, 1000))
@example(1)  # a point of the curve lies exactly on a count of hits
def test_curves_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    scores = random.random(200)
    right = random.random(200) < scores
    precision, mean_score = calibration.calibration_curve(right, scores, n_bins=10, strategy="uniform")
    np.testing.assert_allclose(curves.reliability(scores, right)[0], (mean_score, precision))
    flagged = curves.flag_trade_off(scores[~right], scores[right])
    assert metrics.auc(*flagged) == pytest.approx(metrics.roc_auc_score(right, scores))
    precisions, recalls, _ = metrics.precision_recall_curve(right, scores)
    ours = curves.precision_recall(scores, right, right.sum())
    np.testing.assert_allclose(ours.y[1:], [precisions[recalls >= x - 1e-12].max() for x in ours.x[1:]])
    by_score = [curve.y[50] for curve in curves.by_least_score(scores, right, right.sum())]
    assert by_score == pytest.approx([f(right, scores >= 0.5) for f in (metrics.precision_score, metrics.recall_score)])


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_stands_alone_in_a_browser(own_run, run, tmp_path):
    from playwright.sync_api import sync_playwright

    out = tmp_path / "report.html"
    assert main(["report", str(own_run), str(run), "--out", str(out)]) == 0
    (expected,) = edet.evaluate(own_run).values()
    with sync_playwright() as playwright:
        page, requests, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(out.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [out.as_uri()] and not errors
        assert page.locator("#charts img").count() == 6 and page.locator(".gallery img").count() >= 8
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        row = page.locator("#metrics tr", has_text="box_coverage").locator("td").all_inner_texts()
        assert row[1:3] == [f"{expected['box_coverage']:.2f}", "-"]
        page.locator("summary").first.click()
        assert page.locator("details").first.get_by_text("<b>red</b>", exact=True).is_visible()
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_model_that_detects_nothing_still_gets_a_page(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    silent = ["model.postprocess.score_floor=1", "model.head.background_threshold=1"]
    (copy / "config.yaml").write_text(edet.config.load_config(copy / "config.yaml", silent).to_yaml())
    assert main(["report", str(copy), "--out", str(tmp_path / "report.html")]) == 0
    assert "There are no detections." in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert main(["report", str(copy), "--out", str(copy / "config.yaml")]) == 1
