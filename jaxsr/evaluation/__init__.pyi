from .files import evaluate as evaluate
from .protocols import Protocol as Protocol
from .protocols import Report as Report
from .protocols import Score as Score
from .tables import TableRow as TableRow
from .tables import format_table as format_table
