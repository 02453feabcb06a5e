"""The list from which runs are chosen while watching."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from rich.cells import set_cell_size
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import SelectionList

from wholestep import track
from wholestep._base.text import printable
from wholestep._cli.runs import wording


class RunPicker(ModalScreen[list[str] | None]):
    """Gives the refs of the runs to watch, or None if nothing is to change."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "accept", priority=True),
        Binding("escape,q,r", "dismiss(None)"),
        Binding("f", "dismiss(['latest'])"),
    ]

    def __init__(self, records: Sequence[track.RunRecord], watched: Collection[str]) -> None:
        super().__init__()
        self._choices = SelectionList(*((_line(record), record.id, record.id in watched) for record in records))
        self._edited = False

    def compose(self) -> ComposeResult:
        self._choices.border_title = "Runs"
        self._choices.border_subtitle = "space overlay · enter watch · f follow latest · esc cancel"
        yield self._choices

    def on_selection_list_selection_toggled(self) -> None:
        self._edited = True

    def action_accept(self) -> None:
        """Watch the ticked runs, or the one under the cursor if no tick was changed."""
        if self._edited:
            self.dismiss(self._choices.selected or None)
        else:
            cursor = self._choices.highlighted
            self.dismiss(None if cursor is None else [self._choices.get_option_at_index(cursor).value])


def _line(record: track.RunRecord) -> Text:
    return Text.assemble(
        set_cell_size(printable(record.name), 26),
        (f"  {record.id}  ", "dim"),
        (f"{record.status:8}", wording.STATUS_COLORS.get(record.status, "")),
        (f"  {wording.ago(record.started):>10}", "dim"),
    )
