"""Class names stay text in every output."""

import csv
import os

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import lightning_pcaug as pcaug
from lightning_pcaug.experiments.reports import figures, tables

NAMES = [os.fsdecode("café".encode("latin-1")), "椅子", "~~a~~", "$5 $x"]
DECODED_NAMES = ["café", *NAMES[1:]]


@pytest.fixture
def saved_figures(monkeypatch):
    saved, savefig = [], Figure.savefig

    def record_and_save(figure, *args, **kwargs):
        saved.append(figure)
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    return saved


def test_tables_hold_the_names_as_text():
    rows = [[name] for name in NAMES]
    markdown = [
        line.strip("| ") for line in tables.format_markdown_table(["class"], rows).splitlines()
    ]
    assert markdown[2:] == ["café", "椅子", r"\~\~a\~\~", r"\$5 \$x"]
    latex = [
        line.removesuffix(r" \\") for line in tables.format_latex_table(["c"], rows).splitlines()
    ]
    tildes = 2 * r"\textasciitilde{}"
    assert latex[4:8] == ["café", "椅子", f"{tildes}a{tildes}", r"\$5 \$x"]
    parsed = csv.DictReader(tables.format_csv_table(["class"], rows).splitlines())
    assert [row["class"] for row in parsed] == DECODED_NAMES


@pytest.mark.filterwarnings("error")  # matplotlib warns of each missing glyph
@pytest.mark.parametrize("suffix", [".png", ".pdf"])
def test_figures_have_a_glyph_for_each_character(saved_figures, tmp_path, suffix):
    # The last character is not in DejaVu Sans, but in the STIX fonts that matplotlib ships.
    names = [*NAMES, "\u2a0a"]
    figures.plot_confusion(np.eye(5, dtype=int), names, tmp_path / f"confusion{suffix}")
    figures.plot_comparison({"test": dict.fromkeys(names, (1.0,))}, tmp_path / f"runs{suffix}")
    pcaug.plot_clouds({"a": torch.rand(5, 9, 3)}, tmp_path / f"clouds{suffix}", titles=names)
    confusion, comparison, clouds = (figure.axes for figure in saved_figures)
    for labels in (
        [label.get_text() for label in confusion[0].get_yticklabels()],
        [label.get_text() for label in comparison[0].get_yticklabels()],
        [axes.get_title() for axes in clouds],
    ):
        assert labels.pop(1) in ("椅子", r"\u6905\u5b50")  # the second without a Chinese font
        assert labels == ["café", "~~a~~", "$5 $x", "\u2a0a"]
