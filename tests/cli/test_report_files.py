"""The files of ``write_report``: content, encoding and replacement. All data are synthetic."""

import csv
import io
import json
import os
import signal
import stat
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epiknot as ek
from epiknot.printable import escape_unprintable
from epiknot.report import output_directory, tables

OLD_FILES = {"a.csv": b"old a", "figures/b.svg": b"old b", "report.html": b"old page"}
NEW_FILES = {"a.csv": b"new a", "c.csv": b"new c", "report.html": b"new page"}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and file modes")


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    noise = np.convolve(rng.normal(0, 0.02, 32), [1, 0.7, 0.4], "valid")
    rate = 50 * np.exp(-0.01 * np.arange(30) + noise)
    count = rng.negative_binomial(10, 0.1, 30)
    return pd.DataFrame(
        {"year": np.arange(1990, 2020), "rate": rate, "count": count, "site": np.arange(30) % 5}
    )


@pytest.fixture
def fit(data):
    return ek.joinpoint("rate ~ year", data, n_knots=0)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def add_record(contents):
    record = {
        "epiknot": "0",
        "files": {name: output_directory.compute_checksum(content) for name, content in contents.items()},
    }
    return contents | {"settings.json": json.dumps(record).encode()}


@pytest.mark.parametrize(
    ("name", "fit_model"),
    [
        ("rho", lambda data: ek.joinpoint("rate ~ year", data, rho="estimate", n_knots=0)),
        ("sigma", lambda data: ek.segmented("count ~ year", data, family="negative_binomial", n_knots=0)),
        ("group_sd", lambda data: ek.segmented("I(rate + 5 * site) ~ year", data, groups="site", n_knots=0)),
        ("dispersion", lambda data: ek.segmented("count ~ year", data, family="quasipoisson", n_knots=0)),
    ],
)
def test_estimated_nuisance_parameters_are_reported(data, tmp_path, name, fit_model):
    fit = fit_model(data)
    expected = ({"dispersion": fit.dispersion} | fit.nuisance)[name]
    page = ek.write_report(fit, tmp_path, ci="parametric", figures=0).read_text("utf-8")
    assert pd.read_csv(tmp_path / "nuisance.csv")[name].tolist() == pytest.approx([expected])
    assert f">{expected:#.4g}</td>" in page


def test_a_fixed_rho_is_not_reported_as_an_estimate(data, tmp_path):
    ek.write_report(ek.joinpoint("rate ~ year", data, rho=0.3), tmp_path, ci="parametric", figures=0)
    assert pd.read_csv(tmp_path / "nuisance.csv").columns.tolist() == ["dispersion"]


def test_control_characters_are_escaped_in_the_page_and_the_figure(data, tmp_path):
    label = "North\x0bEast\x00\x1b[31m\uffff {{ 1 }} <b>&"
    data = data.rename(columns={"year": "y\x01"}).assign(region=label)
    page = ek.write_report(ek.joinpoint("rate ~ `y\x01`", data, by="region"), tmp_path, ci="parametric")
    (path,) = tmp_path.glob("figures/*.svg")
    text = "".join(ElementTree.parse(path).getroot().itertext())
    assert r"North\x0bEast\x00\x1b[31m\uffff {{ 1 }} <b>&" in text
    assert r"y\x01" in text
    assert r"North\x0bEast\x00\x1b[31m\uffff {{ 1 }} &lt;b&gt;&amp;" in page.read_text("utf-8")


@given(st.text(st.characters(), min_size=1))
def test_any_label_is_valid_xml_and_one_csv_field(label):
    element = ElementTree.Element("text")
    element.text = escape_unprintable(label)
    assert ElementTree.fromstring(ElementTree.tostring(element)).text == element.text
    content = tables.encode_csv(
        pd.DataFrame({"label": pd.Series([label], dtype=object), "value": 1})
    ).decode()
    _, (field, value) = csv.reader(io.StringIO(content, newline=""), strict=True)
    assert value == "1"
    if label.isprintable():
        assert field in (label, f"'{label}")
    assert not field.lstrip(" ").startswith(("=", "+", "@"))


def test_threads_write_identical_figures_without_setting_rcparams(fit, tmp_path, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    changed_keys = []
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as executor:
        patch.setattr(matplotlib.RcParams, "__setitem__", lambda _, key, value: changed_keys.append(key))
        directories = [tmp_path / "a", tmp_path / "b", tmp_path / "c"]
        list(executor.map(lambda path: ek.write_report(fit, path, ci="parametric"), directories))
    assert changed_keys == []
    (svg,) = {(path / "figures/trend.svg").read_text("utf-8") for path in directories}
    assert ">year</text>" in svg


def test_a_format_1_report_is_replaced(fit, tmp_path):
    with zipfile.ZipFile(Path(__file__).parent / "data/report_format_1.zip") as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "figures/01-synthetic.svg").exists()
    (tmp_path / "figures/mine.png").write_bytes(b"mine")
    ek.write_report(fit, tmp_path, ci="parametric", figures=0)
    actual = read_files(tmp_path)
    checksums = json.loads(actual.pop("settings.json"))["files"]
    assert actual.pop("figures/mine.png") == b"mine"
    assert {name: output_directory.compute_checksum(content) for name, content in actual.items()} == checksums


@posix_only
def test_replaced_files_keep_their_modes(tmp_path):
    output_directory.write_files(tmp_path, add_record(OLD_FILES), [])
    expected = {"a.csv": 0o600, "report.html": 0o444, "settings.json": 0o660}
    for name, mode in expected.items():
        (tmp_path / name).chmod(mode)
    output_directory.write_files(tmp_path, add_record(NEW_FILES), [])
    assert {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in expected} == expected


@pytest.mark.parametrize("call_index", range(4))
@pytest.mark.parametrize("is_signal", [False, True])
def test_an_interrupt_after_any_rename_leaves_one_whole_report(tmp_path, monkeypatch, call_index, is_signal):
    output_directory.write_files(tmp_path, add_record(OLD_FILES), [])
    real_replace, calls, handler = os.replace, [], signal.getsignal(signal.SIGINT)

    def replace_then_interrupt(source, target):
        real_replace(source, target)
        calls.append(source)
        if len(calls) == call_index + 1:
            if not is_signal:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        output_directory.write_files(tmp_path, add_record(NEW_FILES), [])
    assert read_files(tmp_path) == add_record(NEW_FILES if is_signal else OLD_FILES)
    assert signal.getsignal(signal.SIGINT) is handler


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_a_terminated_process_loses_no_file(tmp_path, signal_name):
    output_directory.write_files(tmp_path, add_record(OLD_FILES), [])
    program = f"""
import os, pathlib, signal
from epiknot.report import output_directory
real_replace = os.replace
def replace_then_terminate(source, target):
    real_replace(source, target)
    signal.raise_signal(signal.{signal_name})
os.replace = replace_then_terminate
output_directory.write_files(pathlib.Path({str(tmp_path)!r}), {add_record(NEW_FILES)!r}, [])
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.Signals[signal_name]
    if signal_name == "SIGKILL":
        assert read_files(tmp_path).items() >= (add_record(OLD_FILES) | {"a.csv": b"new a"}).items()
        output_directory.write_files(tmp_path, add_record(NEW_FILES), [])
    assert read_files(tmp_path) == add_record(NEW_FILES)
