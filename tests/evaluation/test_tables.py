import pytest

from jaxsr import UserError
from jaxsr.evaluation import Protocol, Report, Score, TableRow, format_table


def create_report(psnr, lpips=None):
    return Report(Protocol(scale=2, crop=2), {"a.png": Score(psnr, 0.9, lpips)})


def test_columns_follow_the_datasets_of_the_first_row():
    rows = [
        TableRow("a", {"Set5": create_report(35), "Set14": create_report(31)}),
        TableRow("b", {"Set14": create_report(32), "Set5": create_report(36)}),
    ]
    assert "| b | x2 | 36.00 / 0.9000 | 32.00 / 0.9000 |" in format_table(rows, "markdown")


@pytest.mark.parametrize(
    ("reports", "table_format", "message"),
    [
        ([], "text", "at least one report"),
        ([{"Set5": create_report(35)}], "markdwon", "Did you mean 'markdown'"),
        ([{"Set5": create_report(35)}, {"Set14": create_report(31)}], "text", "same datasets"),
        ([{"Set5": create_report(35)}, {"Set5": create_report(35, 0.1)}], "csv", "same metrics"),
    ],
)
def test_invalid_arguments_raise(reports, table_format, message):
    rows = [TableRow("model", row_reports) for row_reports in reports]
    with pytest.raises(UserError, match=message):
        format_table(rows, table_format)
