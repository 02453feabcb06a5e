"""The `watch` application: its state, its keys and the loop that reads the runs."""

import asyncio
import contextlib
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.theme import Theme
from textual.widgets import ContentSwitcher, Footer, Static

from wholestep import track
from wholestep._base.errors import Error
from wholestep._base.text import printable
from wholestep._cli.runs import wording
from wholestep._cli.watch import panels
from wholestep._cli.watch.cards import BACKGROUND, Card, CardGrid, Style
from wholestep._cli.watch.feed import Feed, Watched
from wholestep._cli.watch.picker import RunPicker
from wholestep.track._metrics import SYSTEM_PREFIX

_TABS = ("metrics", "system", "parameters", "provenance")
_SMOOTHING = (0.0, 0.6, 0.9, 0.97, 0.99)
_WINDOWS = (1.0, 0.5, 0.1, 0.01)
_THEME = Theme(
    name="wholestep",
    primary="#5fb3f9",
    accent="#5fb3f9",
    foreground="#d7dae0",
    background=BACKGROUND,
    surface="#1e222a",
    panel="#1e222a",
    variables={"block-cursor-background": "#33405a", "block-cursor-foreground": "#ffffff"},
)

_Item = TypeVar("_Item")


class Dashboard(App[None]):
    """Shows what `feed` gives, asking it again every `interval` seconds."""

    TITLE = "wholestep watch"
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "RunPicker > SelectionList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1, 0)", "select", key_display="←→"),
        Binding("right", "move(1, 0)", show=False),
        Binding("up", "move(0, -1)", show=False),
        Binding("down", "move(0, 1)", show=False),
        Binding("enter", "enlarge(True)", "large"),
        Binding("escape", "enlarge(False)", "grid"),
        Binding("s", "smooth(1)", "smooth"),
        Binding("S", "smooth(-1)", show=False),
        Binding("l", "log", "log"),
        Binding("z", "zoom", "zoom"),
        Binding("tab", "turn(1)", "panel", priority=True),
        Binding("shift+tab", "turn(-1)", show=False, priority=True),
        *(Binding(str(number), f"open({tab!r})", show=False) for number, tab in enumerate(_TABS, 1)),
        Binding("r", "pick", "runs"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, feed: Feed, *, interval: float = 0.5) -> None:
        super().__init__()
        self.register_theme(_THEME)
        self.theme = _THEME.name
        self.runs: list[Watched] = []
        self._feed = feed
        self._interval = interval
        self._feed_changed = asyncio.Event()
        self._notice = "Reading runs…"
        self._tab = _TABS[0]
        self._large = False
        self._shape: tuple[str, int, bool] | None = None
        self._selection: dict[str, str] = {}  # by tab
        self._chart_styles: dict[str, Style] = {}  # by key
        self._grid, self._card = CardGrid(id="grid"), Card()
        self._texts = {name: Static(id=name) for name in ("status", "tabs", "message", "legend", "page")}
        self._page = VerticalScroll(self._texts["page"], id="text")
        self._views = ContentSwitcher(id="views", initial="message")

    def compose(self) -> ComposeResult:
        yield self._texts["status"]
        yield self._texts["tabs"]
        with self._views:
            yield self._texts["message"]
            yield self._grid
            yield Vertical(self._card, self._texts["legend"], id="large")
            yield self._page
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    def on_resize(self) -> None:
        self.call_after_refresh(self._show)

    def on_card_clicked(self, message: Card.Clicked) -> None:
        self._selection[self._tab] = message.key
        self.action_enlarge(not self._large)

    def on_card_grid_scrolled(self, message: CardGrid.Scrolled) -> None:
        self.action_move(0, message.rows)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Whether a key applies just now, which also decides if the footer offers it."""
        if isinstance(self.screen, RunPicker):
            return action == "quit"
        if action == "enlarge":
            return bool(self._keys()) and parameters != (self._large,)
        return bool(self._keys()) if action in ("move", "smooth", "log", "zoom") else True

    def action_move(self, across: int, down: int) -> None:
        keys = self._keys()
        place = keys.index(self._selected()) + across + down * (1 if self._large else self._grid.columns)
        if down == 0:
            place %= len(keys)
        if place >= 0:
            self._selection[self._tab] = keys[min(place, len(keys) - 1)]
            self._show()

    def action_enlarge(self, large: bool) -> None:
        self._large = large
        self._show()

    def action_smooth(self, by: int) -> None:
        self._restyle(self._style()._replace(smoothing=_cycled(_SMOOTHING, self._style().smoothing, by)))

    def action_log(self) -> None:
        self._restyle(self._style()._replace(log=not self._style().log))

    def action_zoom(self) -> None:
        self._restyle(self._style()._replace(window=_cycled(_WINDOWS, self._style().window, 1)))

    def action_turn(self, by: int) -> None:
        self.action_open(_cycled(_TABS, self._tab, by))

    def action_open(self, tab: str) -> None:
        self._tab, self._large = tab, False
        self._page.scroll_home(animate=False)
        self._show()

    async def action_pick(self) -> None:
        try:
            records = await asyncio.to_thread(track.runs)
        except Error as error:
            self.notify(printable(str(error)), severity="error", markup=False)
            return
        self.push_screen(RunPicker(records, {run.record.id for run in self.runs}), self._watch_instead)

    def _watch_instead(self, refs: list[str] | None) -> None:
        try:
            self._feed = Feed(refs) if refs else self._feed
        except Error as error:
            self.notify(printable(str(error)), severity="error", markup=False)
        self._feed_changed.set()
        self.call_after_refresh(self._show)

    async def _follow(self) -> None:
        while True:
            self._feed_changed.clear()
            before = self._notice, [run.record for run in self.runs]
            try:
                self.runs = await asyncio.to_thread(self._feed.poll)
                self._notice = "This run has been deleted. Press r to choose another."
                if self._feed.follows_latest:
                    self._notice = "Waiting for a run…\n\nStart one in another terminal: wholestep train moons"
            except (Error, OSError) as error:
                self.runs, self._notice = [], printable(str(error))
            if before != (self._notice, [run.record for run in self.runs]):
                self._show()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._feed_changed.wait(), self._interval)

    def _keys(self) -> list[str]:
        """The metrics that the open tab charts."""
        if self._tab not in ("metrics", "system"):
            return []
        keys = wording.by_interest(key for run in self.runs for key in run.histories)
        return [key for key in keys if key.startswith(SYSTEM_PREFIX) == (self._tab == "system")]

    def _selected(self) -> str:
        keys = self._keys()
        return key if (key := self._selection.get(self._tab)) in keys and key else keys[0]

    def _style(self) -> Style:
        return self._chart_styles.get(self._selected(), Style())

    def _restyle(self, style: Style) -> None:
        self._selection[self._tab] = self._selected()
        self._chart_styles[self._selected()] = style
        self._show()

    def _show(self) -> None:
        """Bring the screen up to date with the runs and with what has been chosen."""
        view, place = self._fill_view()
        # Laying the screen out takes time from the training, and the footer blinks whenever it is rebuilt.
        shape = view, len(self.runs), isinstance(self.screen, RunPicker)
        changed, self._shape = shape != self._shape, shape
        self._texts["status"].update(panels.status(self.runs, self.size.width), layout=changed)
        self._texts["tabs"].update(self._tab_bar(place), layout=False)
        if changed:
            self._views.current = view
            if not isinstance(self.screen, RunPicker):
                self.set_focus(self._page if view == "text" else None)
            self.refresh_bindings()

    def _fill_view(self) -> tuple[str, str]:
        """Fill the view that should show. Returns its id, and where it stands among its like."""
        if self.runs and self._tab in ("parameters", "provenance"):
            self._texts["page"].update(
                (panels.parameters if self._tab == "parameters" else panels.provenance)(self.runs)
            )
            return "text", ""
        if not (keys := self._keys()):
            self._texts["message"].update(Text(self._why_empty()))
            return "message", ""
        selected = self._selected()
        if self._large:
            self._card.show(selected, self.runs, self._style())
            self._texts["legend"].update(panels.legend(selected, self.runs))
            return "large", f"chart {keys.index(selected) + 1}/{len(keys)}"
        room = self.size.width, self.size.height - 2 - min(len(self.runs), self.size.height * 3 // 10)
        self._grid.show({key: self._chart_styles.get(key, Style()) for key in keys}, selected, self.runs, room)
        return "grid", f"page {self._grid.page}/{self._grid.pages}" * (self._grid.pages > 1)

    def _why_empty(self) -> str:
        if not self.runs:
            return self._notice
        record = self.runs[0].record
        if record.status == "damaged":
            return printable(record.error or "")
        what = "system load" if self._tab == "system" else "metrics"
        return f"No {what} yet." if record.status == "running" else f"This run recorded no {what}."

    def _tab_bar(self, place: str) -> Text:
        bar = Text(no_wrap=True, overflow="crop")
        for number, tab in enumerate(_TABS, 1):
            start = len(bar)
            bar.append(f" {number} {tab.title()} ", "bold reverse" if tab == self._tab else "dim")
            bar.apply_meta({"@mouse.down": f"app.open({tab!r})"}, start, len(bar))
        room = self.size.width - 2 - len(bar)
        remarks = [
            *filter(None, [place, "by seconds" * (self._tab == "system"), "following" * self._feed.follows_latest])
        ]
        while remarks and len(" · ".join(remarks)) >= room:
            remarks.pop()
        return bar.append(" · ".join(remarks).rjust(room), "dim")


def _cycled(items: tuple[_Item, ...], current: _Item, by: int) -> _Item:
    return items[(items.index(current) + by) % len(items)]
